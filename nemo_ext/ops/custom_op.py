"""Calling an op's kernels eagerly, or through `torch.compile`, autograd or export."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Autograd(NamedTuple):
    """The arguments of `torch.library.register_autograd`."""

    setup_context: Callable[..., None]
    backward: Callable[..., Any]


class CustomOp(Generic[Arguments, Result]):
    """Registers `nemo_ext::<name>`, and goes through torch's dispatcher only when a graph or autograd needs it.

    Args:
        run: chooses the kernels and calls them.
        reference: the same in plain torch, which export records and autograd can follow.
        fake: returns empty results of the right shapes, for tracing.
        autograd: without it, `run` must itself use the reference for inputs that need a gradient.
        schema: by default, what the annotations of `run` say.
        is_random: if so, a compiler must not merge two calls that have the same input.
    """

    def __init__(
        self,
        name: str,
        *,
        run: Callable[Arguments, Result],
        reference: Callable[Arguments, Result],
        fake: Callable[..., Result],
        autograd: Autograd | None = None,
        schema: str | None = None,
        is_random: bool = False,
    ) -> None:
        self._run, self._reference, self._has_backward = run, reference, autograd is not None
        qualified, tags = f"nemo_ext::{name}", [torch.Tag.nondeterministic_seeded] if is_random else []
        torch.library.define(qualified, schema or torch.library.infer_schema(run, mutates_args=()), tags=tags)
        torch.library.impl(qualified, "default", torch.compiler.disable(run))
        # `register_fake` looks its caller up among all loaded modules, which takes half a second once NeMo is loaded.
        torch.library.impl(qualified, "Meta", fake)
        if autograd is not None:
            torch.library.register_autograd(qualified, autograd.backward, setup_context=autograd.setup_context)
        self._registered = getattr(torch.ops.nemo_ext, name).default

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if is_exporting():
            return self._reference(*args, **kwargs)
        if torch.compiler.is_compiling():
            is_opaque = self._has_backward or not needs_gradient(*args)
            return (self._registered if is_opaque else self._reference)(*args, **kwargs)
        if self._has_backward and needs_gradient(*args):
            return self._registered(*args, **kwargs)
        return self._run(*args, **kwargs)  # The dispatcher would cost as much as a short utterance.


def is_exporting() -> bool:
    """An exported graph must run without this package, so it always records the reference."""
    # In torch 2.7, `is_exporting()` is wrongly true under `torch.compile`. The flag behind it is right.
    exports = torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
    return exports or torch.jit.is_tracing()


def is_recorded(*values: object) -> bool:
    """Whether a graph or autograd would record a call on `values`. Such a call must not modify them in place."""
    return torch.compiler.is_compiling() or is_exporting() or needs_gradient(*values)


def needs_gradient(*values: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in values)
