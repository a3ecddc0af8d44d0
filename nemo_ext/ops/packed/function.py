"""Running a block under autograd: casting its weights, and saving or recomputing its activations."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nemo_ext.ops.packed.reference import REFERENCE, Kernels

Tensors = dict[str, Tensor]
Saved = list[Tensor | None]


class Weights(NamedTuple):
    """A block's parameters, by the names that it knows them by.

    Attributes:
        plain: those that the kernels read as they are.
        cast: the operands of matrix products, each with its dtype. Several parameters of one shape are joined
            along their first axis, and a pointwise convolution's weight becomes a matrix.
    """

    plain: Tensors
    cast: dict[str, tuple[Sequence[Tensor], torch.dtype]]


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
    """The parameters are the `plain` ones, then those of `cast`, which has each operand's place and dtype."""

    block: Block
    kernels: Kernels
    recompute: bool
    plain: list[str]
    cast: list[tuple[str, slice, torch.dtype]]
    paused: list[Callable[[], list[Tensor | None]]]  # the rest of a backward pass that waits before its collective


def run(block: Block, kernels: Kernels, x: Tensor, weights: Weights, *, recompute: bool) -> Tensor:
    """`block` on `x`, with gradients. With `recompute`, only `x` is kept for them."""
    call, parameters = _Call(block, kernels, recompute, list(weights.plain), [], []), list(weights.plain.values())
    for name, (own, dtype) in weights.cast.items():
        call.cast.append((name, slice(len(parameters), len(parameters) + len(own)), dtype))
        parameters += own
    with without_autocast(x.device):
        if torch.is_grad_enabled() and (x.requires_grad or any(each.requires_grad for each in parameters)):
            rest = (
                _AfterCollective.apply(call, *_after_collective(call, [x, *parameters]))
                if block.before_collective
                else None
            )
            return _BlockFunction.apply(call, rest, x, *parameters)
        with torch.no_grad():
            return block.forward(kernels, x, _operands(call, parameters), None)


def pop(saved: Saved) -> Tensor:
    tensor = saved.pop()
    assert tensor is not None
    return tensor


@contextmanager
def without_autocast(device: torch.device) -> Iterator[None]:
    """Only the flag changes, which costs the host less than entering `torch.autocast`."""
    kind = device.type
    was_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    try:
        if was_on:
            torch.set_autocast_enabled(kind, False)
        yield
    finally:
        if was_on:
            torch.set_autocast_enabled(kind, True)


class _BlockFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, rest: Tensor | None, x: Tensor, *parameters: Tensor) -> Tensor:
        saved: Saved = []
        y = call.block.forward(call.kernels, x, _operands(call, parameters), None if call.recompute else saved)
        ctx.call, ctx.parameter_count = call, len(parameters)
        # The casts are made again in backward: on a small batch they would outweigh the activations.
        ctx.save_for_backward(x, *parameters, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, (x, *rest), (_, needs_rest, needs_x, *needs) = ctx.call, ctx.saved_tensors, ctx.needs_input_grad
        parameters, saved = rest[: ctx.parameter_count], rest[ctx.parameter_count :]
        with without_autocast(x.device):
            if torch.is_grad_enabled():  # `create_graph=True`
                return None, None, *_differentiable_gradients(call, grad, [x, *parameters])
            weights = _operands(call, parameters, casts_biases=call.recompute)
            if call.recompute:
                call.block.forward(call.kernels, x, weights, saved)
            needed = set(compress([INPUT, *call.plain], [needs_x, *needs]))
            needed.update(name for name, place, _ in call.cast if any(needs[place]))
            stages = call.block.backward(call.kernels, grad.contiguous(), x, weights, saved, needed)

            def next_gradients() -> list[Tensor | None]:
                gradients = next(stages)
                return [gradients.get(INPUT), *_for_parameters(call, gradients, parameters)]

            call.paused[:] = [next_gradients] if needs_rest else []
            return None, x.new_empty(0) if needs_rest else None, *next_gradients()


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
    names = [INPUT, *call.plain, *(name for name, place, _ in call.cast for _ in range(place.start, place.stop))]
    return [
        value for name, value in zip(names, values, strict=True) if not name.startswith(call.block.before_collective)
    ]


def _differentiable_gradients(call: _Call, grad: Tensor, inputs: Sequence[Tensor]) -> list[Tensor | None]:
    """Run the block again in plain torch, whose dropout has the same masks, and let autograd differentiate that."""
    # Through aliases, or a weight that earlier blocks share would get their gradient twice.
    x, *parameters = aliases = [each.view_as(each) for each in inputs]
    weights = dict(zip(call.plain, parameters, strict=False))
    weights |= {name: _as_operand(torch.cat(parameters[place]).to(dtype)) for name, place, dtype in call.cast}
    y = call.block.forward(REFERENCE, x, weights, None)
    wanted = [each for each in aliases if each.requires_grad]
    gradients = iter(torch.autograd.grad(y, wanted, grad, create_graph=True, materialize_grads=True))
    return [next(gradients) if each.requires_grad else None for each in aliases]


def _as_operand(weight: Tensor) -> Tensor:
    return weight.flatten(1) if weight.ndim > 2 else weight


class _Copies(defaultdict[tuple[torch.dtype, torch.dtype], tuple[list[Tensor], list[Tensor]]]):
    """Targets and sources by their dtypes. Each pair of dtypes takes one launch, where autocast takes one a tensor."""

    def __init__(self) -> None:
        super().__init__(lambda: ([], []))

    def make(self) -> None:
        for targets, sources in self.values():
            torch._foreach_copy_(targets, sources)


def _operands(call: _Call, parameters: Sequence[Tensor], casts_biases: bool = True) -> Tensors:
    """A backward pass needs only a bias's size, so there it is neither cast nor copied."""
    weights, copies = dict(zip(call.plain, map(Tensor.contiguous, parameters), strict=False)), _Copies()
    for name, place, dtype in call.cast:
        own = parameters[place]
        operand = own[0]
        if operand.ndim == 1 and not casts_biases:
            operand = operand if len(own) == 1 else operand.new_empty(len(own) * operand.shape[0])
        elif len(own) > 1 or operand.dtype != dtype:
            targets, sources = copies[dtype, operand.dtype]
            sources += own
            if len(own) == 1:
                targets.append(operand := torch.empty_like(operand, dtype=dtype))
            else:
                rows, *columns = operand.shape
                operand = operand.new_empty(len(own) * rows, *columns, dtype=dtype)
                targets += operand.split_with_sizes([rows] * len(own))
        weights[name] = _as_operand(operand)
    copies.make()
    return weights


def _for_parameters(call: _Call, gradients: Tensors, parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """Each parameter's own part of the gradients, in its shape and dtype."""
    results, copies = [gradients.get(name) for name in call.plain], _Copies()
    for name, place, _ in call.cast:
        gradient, count, dtype = gradients.get(name), place.stop - place.start, parameters[place.start].dtype
        if gradient is None:
            results += [None] * count
            continue
        if gradient.dtype != dtype:
            targets, sources = copies[dtype, gradient.dtype]
            sources.append(gradient)
            targets.append(gradient := torch.empty_like(gradient, dtype=dtype))
        results += gradient.split_with_sizes([gradient.shape[0] // count] * count) if count > 1 else (gradient,)
    copies.make()
    return [
        result if result is None or result.ndim == parameter.ndim else result.view_as(parameter)
        for result, parameter in zip(results, parameters, strict=True)
    ]
