"""The names of the backends, and where each runs."""

import os

import torch

from nemo_ext.errors import InputError

BACKENDS = ("auto", "numba", "triton", "torch")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
NATIVE_BACKENDS = {"cpu": "numba", "cuda": "triton"}


class BackendError(InputError, RuntimeError):
    """A backend that was asked for by name cannot run. Commands print it as one line, like any bad option."""


def check_backend(backend: str) -> str:
    if backend not in BACKENDS:
        raise InputError(f"backend={backend!r} is unknown; use one of {', '.join(BACKENDS)}.")
    return backend


def runs_on(backend: str, device: torch.device) -> bool:
    is_interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    is_emulated = backend == "triton" and (is_interpreted or device.type == "meta")
    return NATIVE_BACKENDS.get(device.type) == backend or is_emulated
