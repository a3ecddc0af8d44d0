"""Peak memory of one call."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

import torch

from nemo_ext.offload import format_bytes


def peak_extra_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """How far `work` raises memory above where it stood, its result included; None where the system will not say.

    On the CPU this is resident memory, so it counts numba's and MKL's as well as torch's.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse pages that already count
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _status_bytes("VmRSS")
    except (AttributeError, OSError, TypeError):
        return None
    work()
    return _status_bytes("VmHWM") - before


def format_peak(size: int | None) -> str:
    return "not measurable here" if size is None else format_bytes(size)


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
