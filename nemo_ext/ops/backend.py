"""The one place that picks numba, Triton or plain torch for an op, and can say why.

Each op's package has `reference.py`, `cpu.py` and `cuda.py` with the same functions, and a `probe.py` whose
`check(kernels, device, variant)` compares a kernel with the reference on a small input.
"""

import functools
import logging
import os
import warnings
from collections.abc import Hashable
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from nemo_ext.errors import InputError

BACKENDS = ("auto", "numba", "triton", "torch")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_MODULES = {"numba": "cpu", "triton": "cuda", "torch": "reference"}
_NATIVE = {"cpu": "numba", "cuda": "triton"}
_choices: dict[Hashable, ModuleType] = {}
_failures: dict[tuple[str, torch.device], str] = {}

logger = logging.getLogger("nemo_ext.ops")


class BackendError(RuntimeError):
    """A backend that was asked for by name cannot run."""


def check_backend(backend: str) -> str:
    if backend not in BACKENDS:
        raise InputError(f"backend={backend!r} is unknown; use one of {', '.join(BACKENDS)}.")
    return backend


def is_exporting() -> bool:
    """An exported graph must run without this package, so it always records the reference."""
    # In torch 2.7, `torch.compile` takes `is_exporting()` for true. The flag behind it is right.
    exports = torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
    return exports or torch.jit.is_tracing()


def checked_lengths(lengths: Tensor, batch: Tensor) -> Tensor:
    """One int64 length for each row of `batch`, on its device. The ops clamp the values, so nothing syncs."""
    if torch.jit.is_tracing():
        return lengths.long()
    if lengths.shape != batch.shape[:1]:
        raise InputError(
            f"{batch.shape[0]} rows need as many lengths, but the lengths have shape {tuple(lengths.shape)}."
        )
    if lengths.dtype != torch.int64 or lengths.device != batch.device:
        lengths = lengths.to(batch.device, torch.int64, non_blocking=not batch.is_cpu)
    return lengths.contiguous()


def implementation(op: str, requested: str, device: torch.device, variant: Hashable, lacks: str = "") -> ModuleType:
    """The module that runs `op`.

    Args:
        variant: whatever selects the kernel's code path; each one is checked once on each device.
        lacks: the option of this call, if any, that the device's kernel does not implement.
    """
    key = (op, requested, device, variant, lacks)
    if (chosen := _choices.get(key)) is not None:
        return chosen
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        # A check would sync, which capture forbids; so trust only a kernel that was asked for by name.
        return _load(op, "triton" if requested == "triton" and not lacks else "torch")
    backend, reason = _choose(*key)
    _say_once(f"nemo_ext: {op} on {device} runs on {backend}, {reason}.")
    return _choices.setdefault(key, _load(op, backend))


def _choose(op: str, requested: str, device: torch.device, variant: Hashable, lacks: str) -> tuple[str, str]:
    if check_backend(requested) == "torch":
        return "torch", "as asked"
    backend = _NATIVE.get(device.type, "") if requested == "auto" else requested
    if not _serves(backend, device):
        cause = f"{backend or 'no kernel'} {'does not run' if backend else 'runs'} on {device.type} tensors"
    elif lacks:
        cause = f"the {backend} kernel lacks {lacks}"
    else:
        cause = _failures.get((backend, device)) or _self_check(op, backend, device, variant)
        if not cause:
            return backend, "as asked" if requested != "auto" else "the fastest for that device"
        if requested == "auto" and (backend, device) not in _failures:
            _failures[backend, device] = cause
            warnings.warn(f"nemo_ext falls back to plain torch on {device}: {cause}.", stacklevel=2)
    if requested != "auto":
        raise BackendError(f"backend={requested!r} cannot run {op}: {cause}. Use backend='auto' or 'torch'.")
    return "torch", f"because {cause}"


def _serves(backend: str, device: torch.device) -> bool:
    interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return _NATIVE.get(device.type) == backend or (backend == "triton" and (interpreted or device.type == "meta"))


def _self_check(op: str, backend: str, device: torch.device, variant: Hashable) -> str:
    """Why the kernel cannot be trusted, or nothing."""
    try:
        kernels = _load(op, backend)
        if device.type != "meta":
            import_module(f"nemo_ext.ops.{op}.probe").check(kernels, device, variant)
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernel
    except Exception as error:
        verdict = "disagrees with the reference" if isinstance(error, AssertionError) else "does not work"
        return f"the {backend} kernel for {op} {verdict} ({type(error).__name__}: {' '.join(str(error).split()):.400})"
    return ""


def _load(op: str, backend: str) -> ModuleType:
    return import_module(f"nemo_ext.ops.{op}.{_MODULES[backend]}")


@functools.cache
def _say_once(message: str) -> None:
    logger.info(message)
