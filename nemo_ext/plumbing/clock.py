"""The time of day, as a device sees it."""

import time

import torch


def now(device: torch.device) -> float:
    """The wall clock, once the device has caught up."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
