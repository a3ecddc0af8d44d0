"""Faster, lighter NeMo speech training. Names load on first use: importing this loads neither torch nor NeMo."""

from importlib import import_module
from typing import Any

import _nemo_ext_finder
from nemo_ext.collection import CLASSES

# `pip install --target` leaves the .pth file unread.
_nemo_ext_finder.install()

_HOMES = {
    **CLASSES,
    "Prefetcher": "nemo_ext.data.prefetcher",
    "accelerate": "nemo_ext.asr.accelerate",
    "normalize_batch": "nemo_ext.ops.normalize",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nemo_ext' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
