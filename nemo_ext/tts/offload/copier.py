"""Host-to-device copies, and the time they take."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from nemo_ext.ops.devices import side_stream


class Copier:
    """Fills tensors on one device. On CUDA the copies run on a side stream and the host does not wait for them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds = 0.0
        self._untimed: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def copy(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """Copy each source into its target. Work queued on the current stream afterwards sees the result.

        The targets belong to the current stream, not the side stream: the caching allocator keeps a pool for each
        stream, and memory freed into the side stream's pool would be of no use to training.
        """
        if self._device.type != "cuda":
            started = time.perf_counter()
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source)
            self._seconds += time.perf_counter() - started
            return

        current, side = torch.cuda.current_stream(self._device), side_stream(self._device, "weights")
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        side.wait_stream(current)  # Queued kernels may still be using the targets' memory.
        try:
            with torch.cuda.stream(side):
                start.record(side)
                for source, target in zip(sources, targets, strict=True):
                    target.copy_(source, non_blocking=True)
                end.record(side)
        finally:
            current.wait_stream(side)
        self._untimed.append((start, end))

    def seconds(self) -> float:
        """The time all copies so far took. Waits for those in flight."""
        while self._untimed:
            start, end = self._untimed.pop()
            end.synchronize()
            self._seconds += start.elapsed_time(end) / 1000
        return self._seconds
