"""Casting a block's parameters to the operands of its matrix products, and their gradients back.

A block's casts take one launch, where autocast takes one for each tensor. They are made again in backward, since on a
small batch they would outweigh the activations. Blocks of one kind run in turn, so they share the memory for them.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


class Weights(NamedTuple):
    """A block's parameters, by the names that it knows them by.

    Attributes:
        plain: those that the kernels read as they are.
        cast: the operands of matrix products, each with its dtype. Several parameters of one shape are joined
            along their first axis, and a pointwise convolution's weight becomes a matrix.
    """

    plain: Tensors
    cast: dict[str, tuple[Sequence[Tensor], torch.dtype]]

    def parameters(self) -> list[Tensor]:
        parameters = list(self.plain.values())
        for own, _ in self.cast.values():
            parameters += own
        return parameters


class _Operand(NamedTuple):
    """`parts` parameters from the one at `first` on, each of this `shape` and `stored` dtype."""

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
    """The plan for one kind of block. Its methods take the block's `Weights.parameters()`.

    Attributes:
        names: of each parameter. Those that are joined have one name.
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
        """They are good until the next call."""
        if self._buffers is None:
            self._buffers = self._allocate(parameters[0].device)
        for targets, sources in self._buffers.copies:
            torch._foreach_copy_(targets, [parameters[index] for index in sources])
        operands = {name: parameters[index].contiguous() for name, index in self._uncast.items()}
        for name in self._convolutions:
            operands[name] = _as_operand(operands[name])
        return operands | self._buffers.operands

    def differentiable_operands(self, parameters: Sequence[Tensor]) -> Tensors:
        operands = {name: parameters[index] for name, index in self._uncast.items()}
        for name in self._convolutions:
            operands[name] = _as_operand(operands[name])
        for name, first, parts, _, _, dtype in self._cast:
            operands[name] = _as_operand(torch.cat(list(parameters[first : first + parts])).to(dtype))
        return operands

    def gradients(self, by_name: Tensors, parameters: Sequence[Tensor]) -> list[Tensor | None]:
        """Each parameter's own part of the operands' gradients, in its shape and dtype."""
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
