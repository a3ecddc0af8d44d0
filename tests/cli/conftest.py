import logging
import warnings

import pytest
import torch
from nemo.utils import logging as nemo_logging

from nemo_ext.cli.main import main


@pytest.fixture
def nemo_ext(capsys):
    """Run a command in this process and return its output, undoing what it sets for a process of its own."""

    def run(*args, status=0, stream=None):
        loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
        levels, verbosity, threads = (
            [each.level for each in loggers],
            nemo_logging.get_verbosity(),
            torch.get_num_threads(),
        )
        capsys.readouterr()
        try:
            with warnings.catch_warnings():
                actual = main([str(arg) for arg in args])
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
            nemo_logging.set_verbosity(verbosity)
            torch.set_num_threads(threads)
        output = capsys.readouterr()
        assert actual == status, output.err
        return getattr(output, stream or ("err" if status == 2 else "out"))

    return run
