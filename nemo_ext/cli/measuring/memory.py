"""The peak memory of a stretch of work."""

import contextlib
import ctypes
import gc
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from nemo_ext.ops.activation_budget import format_bytes


class PeakMemory:
    """Watches memory from the moment that it is made.

    On the CPU this is resident memory, so it counts numba's and MKL's as well as torch's.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._before: int | None = None
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            self._before = torch.cuda.memory_allocated(device)
            return
        with contextlib.suppress(AttributeError, OSError, TypeError):
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)  # or the work would reuse pages that already count
            Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
            self._before = _status_bytes("VmRSS")

    def extra_bytes(self) -> int | None:
        """How far memory has risen at most; None where the system will not say."""
        if self._before is None:
            return None
        is_cuda = self._device.type == "cuda"
        return (torch.cuda.max_memory_allocated(self._device) if is_cuda else _status_bytes("VmHWM")) - self._before


def peak_extra_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """How far `work` raises memory above where it stood, its result included."""
    peak = PeakMemory(device)
    work()
    return peak.extra_bytes()


def compare_peaks(contenders: Mapping[str, Callable[[], object]], device: torch.device) -> dict[str, Any]:
    """Run each contender once. On a CPU, do so before `keep_allocator_warm`."""
    return summarize_bytes("peak", {name: peak_extra_bytes(work, device) for name, work in contenders.items()})


def summarize_bytes(kind: str, sizes: Mapping[str, int | None]) -> dict[str, Any]:
    """Each contender's `<kind>_bytes`, and its `<kind>_share` of stock's."""
    stock = sizes.get("stock")
    shares = {name: size / stock for name, size in sizes.items() if size and stock and name != "stock"}
    return {f"{kind}_bytes": sizes, f"{kind}_share": shares}


def format_peak(size: int | None) -> str:
    return "not measurable here" if size is None else format_bytes(size)


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
