"""Choosing the backend that runs an op, and probing its kernels before their first use."""

import functools
import logging
import os
import pkgutil
import warnings
from collections.abc import Callable, Hashable, Sequence
from importlib import import_module
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from nemo_ext import ops
from nemo_ext.errors import InputError

BACKENDS = ("auto", "numba", "triton", "torch")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
NATIVE_BACKENDS = {"cpu": "numba", "cuda": "triton"}

Kernels = TypeVar("Kernels")
Variant = TypeVar("Variant", bound=Hashable)

logger = logging.getLogger("nemo_ext.ops")
_kernel_sets: "dict[str, KernelSet[Any, Any]]" = {}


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


class KernelSet(Generic[Kernels, Variant]):
    """An op's kernels on every backend. It picks one backend for a call, and logs why.

    `Kernels` is a protocol that the op's `reference`, `cpu` and `cuda` modules satisfy. `Variant` is a named tuple of
    whatever selects a kernel's code path.

    Args:
        reference: the definition in plain torch, and the fallback.
        load: imports the kernels of `numba` or `triton`.
        probe: raises AssertionError if a variant of these kernels disagrees with the reference on a small input.
        typical_variants: those of a common recipe, for `doctor`.
    """

    def __init__(
        self,
        name: str,
        *,
        reference: Kernels,
        load: Callable[[str], Kernels],
        probe: Callable[[Kernels, torch.device, Variant], None],
        typical_variants: Sequence[Variant],
    ) -> None:
        self.name, self.reference, self.typical_variants = name, reference, typical_variants
        self._load, self._probe = load, probe
        self._choices: dict[Hashable, Kernels] = {}
        self._failures: dict[tuple[str, torch.device], str] = {}
        _kernel_sets[name] = self

    def kernels(self, requested: str, device: torch.device, variant: Variant, unsupported_option: str = "") -> Kernels:
        """The kernels that run this call. Each variant is probed once on each device.

        Args:
            unsupported_option: the option of this call, if any, that only the reference implements.
        """
        key = (requested, device, variant, unsupported_option)
        if (chosen := self._choices.get(key)) is not None:
            return chosen
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            # A probe would sync, which capture forbids. So unprobed kernels run only if they were asked for by name.
            return self._load("triton") if requested == "triton" and not unsupported_option else self.reference
        backend, reason = self._choose(*key)
        _log_once(f"nemo_ext: {self.name} on {device} runs on {backend}, {reason}.")
        return self._choices.setdefault(key, self.reference if backend == "torch" else self._load(backend))

    def failure(self, requested: str, device: torch.device) -> str | None:
        """Why `auto` fell back to plain torch on this device, if it did. That may be far slower than stock."""
        return self._failures.get((NATIVE_BACKENDS.get(device.type, ""), device)) if requested == "auto" else None

    def _choose(self, requested: str, device: torch.device, variant: Variant, unsupported: str) -> tuple[str, str]:
        """The backend, and the reason for the log."""
        if check_backend(requested) == "torch":
            return "torch", "as asked"
        backend = NATIVE_BACKENDS.get(device.type, "") if requested == "auto" else requested
        if not runs_on(backend, device):
            subject = f"{backend} does not run" if backend else "no kernel runs"
            cause = f"{subject} on {device.type} tensors"
        elif unsupported:
            cause = f"the {backend} kernel lacks {unsupported}"
        else:
            cause = self._failures.get((backend, device)) or self._failure_reason(backend, device, variant)
            if not cause:
                return backend, "as asked" if requested != "auto" else "the fastest for that device"
            if requested == "auto" and (backend, device) not in self._failures:
                self._failures[backend, device] = cause
                warnings.warn(f"nemo_ext falls back to plain torch on {device}: {cause}.", stacklevel=2)
        if requested != "auto":
            raise BackendError(f"backend={requested!r} cannot run {self.name}: {cause}. Use backend='auto' or 'torch'.")
        return "torch", f"because {cause}"

    def _failure_reason(self, backend: str, device: torch.device, variant: Variant) -> str:
        """Load and probe the kernels. The result is empty if they work."""
        try:
            kernels = self._load(backend)
            if device.type != "meta":
                self._probe(kernels, device, variant)
        except torch.OutOfMemoryError:
            raise  # says nothing about the kernel
        except Exception as error:
            verdict = "disagrees with the reference" if isinstance(error, AssertionError) else "does not work"
            detail = f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
            return f"the {backend} kernel for {self.name} {verdict} ({detail})"
        return ""


def all_kernel_sets() -> list[KernelSet[Any, Any]]:
    """Every op's. Each op is a folder here, and registers its set on import."""
    for module in pkgutil.iter_modules(ops.__path__):
        if module.ispkg:
            import_module(f"{ops.__name__}.{module.name}")
    return list(_kernel_sets.values())


@functools.cache
def _log_once(message: str) -> None:
    logger.info(message)


def noise(*shape: int, device: torch.device) -> Tensor:
    """A probe's input. It has a generator of its own, so that a probe does not change a seeded run."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu").to(device)


def expect_close(actual: Tensor, expected: Tensor) -> None:
    """Raise AssertionError beyond the front end's parity bound, plus the rounding of the dtype."""
    rounding = 2 * torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0
    if not torch.allclose(actual.double(), expected.double(), rtol=rounding, atol=2e-3, equal_nan=True):
        raise AssertionError(f"off by {(actual.double() - expected.double()).abs().max():.3g}")
