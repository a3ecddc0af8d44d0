"""Running a block under autograd, which saves or recomputes its activations."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nemo_ext.ops.packed.casts import Casts, SharedCasts, Tensors, Weights
from nemo_ext.ops.packed.reference import REFERENCE, Kernels

Saved = list[Tensor | None]


class Block(Protocol):
    """A part of the encoder for one batch. Running it again gives the same result, and updates no statistics."""

    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, saved: Saved | None) -> Tensor:
        """Unless `saved` is None, append to it what `backward` needs."""

    def backward(
        self, kernels: Kernels, grad: Tensor, x: Tensor, weights: Tensors, saved: Saved, needed: Collection[str]
    ) -> Iterator[Tensors]:
        """At least the `needed` gradients: the weights', which may be flat, and that of `x` under the name `INPUT`.

        If it has `before_collective`, it yields those weights' gradients first, and the others after its collective.
        """

    @property
    def before_collective(self) -> tuple[str, ...]:
        """If its backward pass makes a collective: how the names begin of the gradients that are ready by then."""


INPUT = "input"


class _Call(NamedTuple):
    block: Block
    kernels: Kernels
    casts: Casts
    recompute: bool
    paused: list[Callable[[], list[Tensor | None]]]  # the rest of a backward pass that waits before its collective


def run(block: Block, kernels: Kernels, x: Tensor, weights: Weights, casts: SharedCasts, *, recompute: bool) -> Tensor:
    """`block` on `x`, with gradients. With `recompute`, only `x` is kept for them."""
    call, parameters = _Call(block, kernels, casts.of(weights), recompute, []), weights.parameters()
    with without_autocast(x.device):
        if not (torch.is_grad_enabled() and (x.requires_grad or any(each.requires_grad for each in parameters))):
            with torch.no_grad():
                return block.forward(kernels, x, call.casts.operands(parameters), None)
        link = None
        if block.before_collective:
            link = _AfterCollective.apply(call, *_after_collective(call, [x, *parameters]))
        return _BlockFunction.apply(call, link, x, *parameters)


def pop(saved: Saved) -> Tensor:
    tensor = saved.pop()
    assert tensor is not None
    return tensor


class without_autocast:
    """Only the flag changes, which costs the host less than entering `torch.autocast`."""

    def __init__(self, device: torch.device) -> None:
        self._kind = device.type

    def __enter__(self) -> None:
        self._was_on = torch.amp.is_autocast_available(self._kind) and torch.is_autocast_enabled(self._kind)
        if self._was_on:
            torch.set_autocast_enabled(self._kind, False)

    def __exit__(self, *_: object) -> None:
        if self._was_on:
            torch.set_autocast_enabled(self._kind, True)


class _BlockFunction(torch.autograd.Function):
    """`link` is the empty result of `_AfterCollective`, which makes autograd run that one next."""

    @staticmethod
    def forward(ctx: Any, call: _Call, link: Tensor | None, x: Tensor, *parameters: Tensor) -> Tensor:
        saved: Saved = []
        y = call.block.forward(call.kernels, x, call.casts.operands(parameters), None if call.recompute else saved)
        ctx.call = call
        ctx.save_for_backward(x, *parameters, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        block, kernels, casts, recompute, paused = ctx.call
        (x, *kept), (_, is_linked, *needs) = ctx.saved_tensors, ctx.needs_input_grad
        parameters, saved = kept[: len(casts.names)], kept[len(casts.names) :]
        with without_autocast(x.device):
            if torch.is_grad_enabled():  # `create_graph=True`
                return None, None, *_differentiable_gradients(ctx.call, grad, [x, *parameters])
            weights = casts.operands(parameters)
            if recompute:
                block.forward(kernels, x, weights, saved)
            needed = set(compress([INPUT, *casts.names], needs))
            stages = block.backward(kernels, grad.contiguous(), x, weights, saved, needed)

            def next_gradients() -> list[Tensor | None]:
                gradients = next(stages)
                return [gradients.get(INPUT), *casts.gradients(gradients, parameters)]

            paused[:] = [next_gradients] if is_linked else []
            return None, x.new_empty(0) if is_linked else None, *next_gradients()


class _AfterCollective(torch.autograd.Function):
    """Finishes a backward pass, once autograd has delivered the gradients that were ready before its collective.

    DDP reduces gradients as they are delivered, in the process group that `SyncBatchNorm` uses too. So a rank meets one
    that runs stock's layer only if it delivers each gradient on the same side of the collective.
    """

    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.call = call
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.call.paused:
            return (None,) * len(ctx.needs_input_grad)
        with without_autocast(grad.device):
            return None, *_after_collective(ctx.call, ctx.call.paused.pop()())


def _after_collective(call: _Call, values: Sequence[Any]) -> list[Any]:
    """Of one value for the input and one for each parameter, those whose gradients come after the collective."""
    named = zip([INPUT, *call.casts.names], values, strict=True)
    return [value for name, value in named if not name.startswith(call.block.before_collective)]


def _differentiable_gradients(call: _Call, grad: Tensor, inputs: Sequence[Tensor]) -> list[Tensor | None]:
    """Run the block again in plain torch, whose dropout has the same masks, and let autograd differentiate that."""
    # Through aliases, or a weight that earlier blocks share would get their gradient twice.
    x, *parameters = aliases = [each.view_as(each) for each in inputs]
    y = call.block.forward(REFERENCE, x, call.casts.differentiable_operands(parameters), None)
    wanted = [each for each in aliases if each.requires_grad]
    gradients = iter(torch.autograd.grad(y, wanted, grad, create_graph=True, materialize_grads=True))
    return [next(gradients) if each.requires_grad else None for each in aliases]
