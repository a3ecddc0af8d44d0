import logging
import signal

import pytest
import torch
from nemo.utils import logging as nemo_logging

from nemo_ext.cli.main import main


@pytest.fixture
def as_a_command():
    """Undo what a command sets for a process of its own, and give it a terminal's signals meanwhile."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels, verbosity, threads = [each.level for each in loggers], nemo_logging.get_verbosity(), torch.get_num_threads()
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL, signal.SIGTERM: signal.SIG_DFL}
    handlers = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)
    nemo_logging.set_verbosity(verbosity)
    torch.set_num_threads(threads)


@pytest.fixture
def nemo_ext(capsys, as_a_command):
    """Run a command in this process and return its output."""

    def run(*args, status=0, stream=None):
        capsys.readouterr()
        actual = main([str(arg) for arg in args])
        output = capsys.readouterr()
        assert actual == status, output.err
        return getattr(output, stream or ("err" if status == 2 else "out"))

    return run
