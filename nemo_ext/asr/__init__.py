"""Subclasses of NeMo's ASR modules."""

import logging

from nemo.utils import logging as nemo_logging


class _ToNemoLog(logging.Handler):
    """NeMo's scripts show no INFO lines but their own, and the ops may not import NeMo."""

    def emit(self, record: logging.LogRecord) -> None:
        nemo_logging.info(record.getMessage())


_ops_logger = logging.getLogger("nemo_ext.ops")
_ops_logger.setLevel(logging.INFO)
_ops_logger.addHandler(_ToNemoLog())
_ops_logger.propagate = False  # or the root handler of a NeMo script prints each line again
