"""CUDA streams for copies that overlap the step."""

import functools

import torch


@functools.cache
def side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """One for each purpose, so that a large upload cannot hold up a batch.

    It is kept for good: the allocator has a pool for each stream, so a stream for each epoch would strand memory.

    Its priority is high because torch deals streams in turn from a pool of 32 for each priority. NeMo's decoders draw
    from the default pool whenever they capture a CUDA graph, and a copy on a capturing stream would join the graph.
    """
    return torch.cuda.Stream(device, priority=-1)
