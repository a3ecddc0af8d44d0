"""The device that a benchmark runs on."""

import time

import torch

from nemo_ext.errors import InputError


def chosen_device(name: str | None) -> torch.device:
    """The device for `--device`; None takes a GPU if there is one."""
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name is None:
        name = "cuda" if len(available) > 1 else "cpu"
    if (device := "cuda:0" if name == "cuda" else name) not in available:
        raise InputError(f"--device is {name!r}, but this machine has {', '.join(available)}.")
    return torch.device(device)


def now(device: torch.device) -> float:
    """The wall clock, once the device has caught up."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
