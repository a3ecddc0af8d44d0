"""A device's clock, and CUDA streams for copies that overlap the step."""

import functools
import time

import torch


def now(device: torch.device) -> float:
    """The wall clock, after the device has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@functools.cache
def side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """One for each purpose, so that a large upload cannot hold up a batch.

    It is cached for the whole process. The allocator has a pool for each stream, so new streams would strand memory.

    Its priority is high because torch hands out streams in turn from a pool of 32 for each priority. NeMo's decoders
    take one from the default pool to capture a CUDA graph, and a copy on that stream would be captured too.
    """
    return torch.cuda.Stream(device, priority=-1)
