"""An op: its kernels on each backend, and the choice among them."""

import functools
import logging
import pkgutil
import warnings
from collections.abc import Callable, Hashable, Sequence
from importlib import import_module
from typing import Any, Generic, TypeVar

import torch

from nemo_ext import ops
from nemo_ext.ops.backend import NATIVE_BACKENDS, BackendError, check_backend, runs_on

Kernels = TypeVar("Kernels")
Variant = TypeVar("Variant", bound=Hashable)

logger = logging.getLogger("nemo_ext.ops")
_ops: "dict[str, Op[Any, Any]]" = {}


class Op(Generic[Kernels, Variant]):
    """Picks numba, Triton or plain torch for a call, checks a kernel before its first use, and says why.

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
        _ops[name] = self

    def kernels(self, requested: str, device: torch.device, variant: Variant, unsupported_option: str = "") -> Kernels:
        """The module that runs this call. Each variant is checked once on each device.

        Args:
            unsupported_option: the option of this call, if any, that only the reference implements.
        """
        key = (requested, device, variant, unsupported_option)
        if (chosen := self._choices.get(key)) is not None:
            return chosen
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            # A check would sync, which capture forbids; so trust only a kernel that was asked for by name.
            return self._load("triton") if requested == "triton" and not unsupported_option else self.reference
        backend, reason = self._choose(*key)
        _say_once(f"nemo_ext: {self.name} on {device} runs on {backend}, {reason}.")
        return self._choices.setdefault(key, self.reference if backend == "torch" else self._load(backend))

    def failure(self, requested: str, device: torch.device) -> str | None:
        """Why `auto` has given up this device's kernels, if it has. Plain torch may be far slower than stock."""
        return self._failures.get((NATIVE_BACKENDS.get(device.type, ""), device)) if requested == "auto" else None

    def _choose(self, requested: str, device: torch.device, variant: Variant, unsupported: str) -> tuple[str, str]:
        if check_backend(requested) == "torch":
            return "torch", "as asked"
        backend = NATIVE_BACKENDS.get(device.type, "") if requested == "auto" else requested
        if not runs_on(backend, device):
            cause = f"{backend or 'no kernel'} {'does not run' if backend else 'runs'} on {device.type} tensors"
        elif unsupported:
            cause = f"the {backend} kernel lacks {unsupported}"
        else:
            cause = self._failures.get((backend, device)) or self._why_untrusted(backend, device, variant)
            if not cause:
                return backend, "as asked" if requested != "auto" else "the fastest for that device"
            if requested == "auto" and (backend, device) not in self._failures:
                self._failures[backend, device] = cause
                warnings.warn(f"nemo_ext falls back to plain torch on {device}: {cause}.", stacklevel=2)
        if requested != "auto":
            raise BackendError(f"backend={requested!r} cannot run {self.name}: {cause}. Use backend='auto' or 'torch'.")
        return "torch", f"because {cause}"

    def _why_untrusted(self, backend: str, device: torch.device, variant: Variant) -> str:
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


def all_ops() -> list[Op[Any, Any]]:
    """Every op of the package. Each is a folder here, and registers itself on import."""
    for module in pkgutil.iter_modules(ops.__path__):
        if module.ispkg:
            import_module(f"{ops.__name__}.{module.name}")
    return list(_ops.values())


@functools.cache
def _say_once(message: str) -> None:
    logger.info(message)
