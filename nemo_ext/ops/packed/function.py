"""Running a block under autograd: casting its weights, and saving or recomputing its activations.

One launch casts all of a block's weights, where autocast takes one for each. The casts are not saved but made again in
backward, since on a small batch they would outweigh the activations. Blocks of one kind run one after another, so they
share the buffers for their casts.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nemo_ext.ops.packed.reference import REFERENCE, Kernels

Tensors = dict[str, Tensor]

Saved = list[Tensor | None]


class Weights(NamedTuple):
    """A block's parameters, by name.

    Attributes:
        plain: those that the kernels read as they are.
        cast: the operands of matrix products, each with its dtype. Several parameters of one shape are
            concatenated along their first axis, and a pointwise convolution's weight becomes a matrix.
    """

    plain: Tensors
    cast: dict[str, tuple[Sequence[Tensor], torch.dtype]]

    def parameters(self) -> list[Tensor]:
        parameters = list(self.plain.values())
        for own, _ in self.cast.values():
            parameters += own
        return parameters


class _Operand(NamedTuple):
    """`parts` parameters from index `first` on. Each has this `shape`, and is cast from `stored` to `dtype`."""

    name: str
    first: int
    parts: int
    shape: torch.Size
    stored: torch.dtype
    dtype: torch.dtype


class _Buffers(NamedTuple):
    """`copies` has an entry for each pair of dtypes: the targets, and the indices of the parameters that fill them."""

    operands: Tensors
    copies: list[tuple[list[Tensor], list[int]]]


class Casts:
    """How to cast the weights of one kind of block. Its methods take the block's `Weights.parameters()`.

    Attributes:
        names: each parameter's name. Those that are concatenated share one.
    """

    def __init__(self, weights: Weights) -> None:
        self.names = list(weights.plain)
        self._uncast = {name: index for index, name in enumerate(self.names)}
        self._cast: list[_Operand] = []
        self._convolutions: list[str] = []
        for name, (own, dtype) in weights.cast.items():
            if len(own) > 1 or own[0].dtype != dtype:
                self._cast.append(_Operand(name, len(self.names), len(own), own[0].shape, own[0].dtype, dtype))
            else:
                self._uncast[name] = len(self.names)
                self._convolutions += [name] if own[0].ndim > 2 else []
            self.names += [name] * len(own)
        self._not_vectors = [index for index, each in enumerate(weights.parameters()) if each.ndim > 1]
        self._buffers: _Buffers | None = None

    def operands(self, parameters: Sequence[Tensor]) -> Tensors:
        """The weights by name, cast. The next call overwrites the casts."""
        if self._buffers is None:
            self._buffers = self._allocate(parameters[0].device)
        for targets, sources in self._buffers.copies:
            torch._foreach_copy_(targets, [parameters[index] for index in sources])
        operands = {name: parameters[index].contiguous() for name, index in self._uncast.items()}
        for name in self._convolutions:
            operands[name] = _as_operand(operands[name])
        return operands | self._buffers.operands

    def differentiable_operands(self, parameters: Sequence[Tensor]) -> Tensors:
        """Like `operands`, but in new tensors that autograd can follow."""
        operands = {name: parameters[index] for name, index in self._uncast.items()}
        for name in self._convolutions:
            operands[name] = _as_operand(operands[name])
        for name, first, parts, _, _, dtype in self._cast:
            operands[name] = _as_operand(torch.cat(list(parameters[first : first + parts])).to(dtype))
        return operands

    def gradients(self, by_name: Tensors, parameters: Sequence[Tensor]) -> list[Tensor | None]:
        """Split the operands' gradients into one for each parameter, in that parameter's shape and dtype."""
        results = list(map(by_name.get, self.names))
        copies: defaultdict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for _, first, parts, _, stored, _ in self._cast:
            if (gradient := results[first]) is None:
                continue
            if gradient.dtype != stored:
                targets, sources = copies[gradient.dtype, stored]
                sources.append(gradient)
                targets.append(gradient := torch.empty_like(gradient, dtype=stored))
                results[first] = gradient
            if parts > 1:
                results[first : first + parts] = gradient.split_with_sizes([gradient.shape[0] // parts] * parts)
        for targets, sources in copies.values():
            torch._foreach_copy_(targets, sources)
        for index in self._not_vectors:
            if (result := results[index]) is not None and result.ndim != parameters[index].ndim:
                results[index] = result.view_as(parameters[index])
        return results

    def release(self) -> None:
        self._buffers = None

    def _allocate(self, device: torch.device) -> _Buffers:
        operands = {}
        copies: defaultdict[object, tuple[list[Tensor], list[int]]] = defaultdict(lambda: ([], []))
        for name, first, parts, (rows, *columns), stored, dtype in self._cast:
            joined = torch.empty(parts * rows, *columns, dtype=dtype, device=device)
            targets, sources = copies[stored, dtype]
            targets += joined.split_with_sizes([rows] * parts)
            sources += range(first, first + parts)
            operands[name] = _as_operand(joined)
        return _Buffers(operands, list(copies.values()))


class SharedCasts(dict[object, Casts]):
    """One pass's `Casts`, for each kind of block in it."""

    def of(self, weights: Weights) -> Casts:
        cast = [(name, len(own), own[0].shape, own[0].dtype, dtype) for name, (own, dtype) in weights.cast.items()]
        kind = (*weights.plain, *cast)
        if (casts := self.get(kind)) is None:
            casts = self[kind] = Casts(weights)
        return casts

    def release(self) -> None:
        """Free their memory between the forward and the backward pass."""
        for casts in self.values():
            casts.release()


def _as_operand(weight: Tensor) -> Tensor:
    return weight.flatten(1) if weight.ndim > 2 else weight


class Block(Protocol):
    """A part of the encoder for one batch. Running it again gives the same result, and updates no statistics."""

    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, saved: Saved | None) -> Tensor:
        """Unless `saved` is None, append to it what `backward` needs."""

    def backward(
        self, kernels: Kernels, grad: Tensor, x: Tensor, weights: Tensors, saved: Saved, needed: Collection[str]
    ) -> Iterator[Tensors]:
        """Yield at least the `needed` gradients by name. Those of weights may be flat, and that of `x` is `INPUT`.

        A block with `before_collective` yields twice: those gradients first, and the others after its collective.
        """

    @property
    def before_collective(self) -> tuple[str, ...]:
        """The name prefixes of the gradients that are ready before backward's collective. Empty if it has none."""


INPUT = "input"


class _Call(NamedTuple):
    block: Block
    kernels: Kernels
    casts: Casts
    recompute: bool
    paused: list[Callable[[], list[Tensor | None]]]  # the rest of a backward pass that waits before its collective


def run(block: Block, kernels: Kernels, x: Tensor, weights: Weights, casts: SharedCasts, *, recompute: bool) -> Tensor:
    """Run `block` on `x` under autograd. With `recompute`, only `x` is saved, and backward runs the block again."""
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
    """Turns autocast off by its flag alone, which takes less host time than entering `torch.autocast`."""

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
    """`link` is the empty result of `_AfterCollective`. It makes autograd run that backward after this one."""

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

    DDP reduces gradients as they are delivered, in the process group that `SyncBatchNorm` uses too. Other ranks may run
    stock's layer. So each gradient must be delivered on the same side of the collective as in stock, or the ranks'
    collectives would be out of order.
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
    """`values` match the input and the parameters. Keep those whose gradients come after the collective."""
    named = zip([INPUT, *call.casts.names], values, strict=True)
    return [value for name, value in named if not name.startswith(call.block.before_collective)]


def _differentiable_gradients(call: _Call, grad: Tensor, inputs: Sequence[Tensor]) -> list[Tensor | None]:
    """Run the block again in plain torch, whose dropout has the same masks, and let autograd differentiate that."""
    # Differentiate with respect to views. Otherwise a weight shared with an earlier block would be counted twice.
    x, *parameters = aliases = [each.view_as(each) for each in inputs]
    y = call.block.forward(REFERENCE, x, call.casts.differentiable_operands(parameters), None)
    wanted = [each for each in aliases if each.requires_grad]
    gradients = iter(torch.autograd.grad(y, wanted, grad, create_graph=True, materialize_grads=True))
    return [next(gradients) if each.requires_grad else None for each in aliases]
