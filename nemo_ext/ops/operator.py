"""The one way from a call to an op's kernels: eagerly, or through `torch.compile`, autograd or export."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Backward(NamedTuple):
    """As `torch.library.register_autograd` takes them."""

    remember: Callable[..., None]
    gradients: Callable[..., Any]


class Operator(Generic[Arguments, Result]):
    """Registers `nemo_ext::<name>`, and sends each call the right way.

    Args:
        run: chooses the kernels and calls them.
        plain: the same in plain torch, which export records and autograd can follow.
        allocate: empty results of the right shapes.
        backward: without it, `run` must itself use the reference for inputs that need a gradient.
        schema: by default, what the annotations of `run` say.
        draws: whether it is random, so that two calls with one input must not be merged.
    """

    def __init__(
        self,
        name: str,
        *,
        run: Callable[Arguments, Result],
        plain: Callable[Arguments, Result],
        allocate: Callable[..., Result],
        backward: Backward | None = None,
        schema: str | None = None,
        draws: bool = False,
    ) -> None:
        self._run, self._plain, self._has_backward = run, plain, backward is not None
        qualified, tags = f"nemo_ext::{name}", [torch.Tag.nondeterministic_seeded] if draws else []
        torch.library.define(qualified, schema or torch.library.infer_schema(run, mutates_args=()), tags=tags)
        torch.library.impl(qualified, "default", torch.compiler.disable(run))
        # `register_fake` looks its caller up among all loaded modules, which takes half a second once NeMo is loaded.
        torch.library.impl(qualified, "Meta", allocate)
        if backward is not None:
            torch.library.register_autograd(qualified, backward.gradients, setup_context=backward.remember)
        self._registered = getattr(torch.ops.nemo_ext, name).default

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if is_exporting():
            return self._plain(*args, **kwargs)
        if torch.compiler.is_compiling():
            is_opaque = self._has_backward or not needs_gradient(*args)
            return (self._registered if is_opaque else self._plain)(*args, **kwargs)
        if self._has_backward and needs_gradient(*args):
            return self._registered(*args, **kwargs)
        return self._run(*args, **kwargs)  # The dispatcher would cost as much as a short utterance.


def is_exporting() -> bool:
    """An exported graph must run without this package, so it always records the reference."""
    # In torch 2.7, `torch.compile` takes `is_exporting()` for true. The flag behind it is right.
    exports = torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
    return exports or torch.jit.is_tracing()


def is_recorded(*values: object) -> bool:
    """Whether a graph or autograd would see a call on `values`, which then may not write into them."""
    return torch.compiler.is_compiling() or is_exporting() or needs_gradient(*values)


def needs_gradient(*values: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in values)
