"""The device that a benchmark runs on."""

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
