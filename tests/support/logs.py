"""Reading NeMo's log."""

import logging
from contextlib import contextmanager

from nemo.utils import logging as nemo_logging


@contextmanager
def nemo_log():
    """The lines that NeMo's logger prints in the block."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("nemo_logger")
    logger.addHandler(handler)
    try:
        with nemo_logging.temp_verbosity(logging.INFO):
            yield lines
    finally:
        logger.removeHandler(handler)
