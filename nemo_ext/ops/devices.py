"""A device's clock, and CUDA streams for copies that overlap the step."""

import functools
import time

import torch


def now(device: torch.device) -> float:
    """The wall clock, once the device has caught up."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@functools.cache
def side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """One for each purpose, so that a large upload cannot hold up a batch.

    It is kept for good: the allocator has a pool for each stream, so a stream for each epoch would strand memory.

    Its priority is high because torch deals streams in turn from a pool of 32 for each priority. NeMo's decoders draw
    from the default pool whenever they capture a CUDA graph, and a copy on a capturing stream would join the graph.
    """
    return torch.cuda.Stream(device, priority=-1)
