"""A Conformer layer: four branches on the residual stream, and a last layer norm.

A branch is a layer norm, a product up, its own middle, and a product down. It keeps the residual stream and the first
product, from which the backward kernels rebuild the norm's result, the activation and dropout.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_ext.ops.packed.function import INPUT, Saved, Tensors
from nemo_ext.ops.packed.layout import Layout
from nemo_ext.ops.packed.operands import Affine, AttentionSums, Dropout, Epilogue, Norm, Relative
from nemo_ext.ops.packed.reference import Kernels
from nemo_ext.ops.packed.sums import PartialSums


class Backward(NamedTuple):
    """A layer's backward pass under way. Matrices' gradients go to `gradients`, and all others to `sums`."""

    kernels: Kernels
    weights: Tensors
    sums: PartialSums
    gradients: Tensors
    needed: Collection[str]

    def affine_sums(self, name: str) -> Affine:
        return Affine(self.sums[f"{name}.weight"], self.sums.get(f"{name}.bias"))

    def add_matrix_gradient(self, name: str, grad_output: Tensor, x: Tensor | None) -> None:
        if x is not None and name in self.needed:
            self.gradients[name] = torch.mm(grad_output.t(), x)


class Middle(Protocol):
    """What a branch does between its two products."""

    @property
    def name(self) -> str:
        """What the names of the branch's weights begin with."""

    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, saved: Saved | None) -> Tensor: ...

    def backward(self, backward: Backward, grad: Tensor, saved: Saved) -> tuple[Tensor, Tensor]:
        """The gradient of `x`, and the forward result again. It pops what `forward` saved."""


class Branch(NamedTuple):
    """Its weights are the `.weight` and `.bias` of `<name>.norm`, `<name>.up` and `<name>.down`, and the middle's."""

    middle: Middle
    eps: float
    dropout: Dropout
    factor: float = 1.0


@dataclass(frozen=True)
class FeedForward:
    name: str
    dropout: Dropout

    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, saved: Saved | None) -> Tensor:
        if saved is not None:
            saved.append(x)
        return kernels.swish(x, self.dropout)

    def backward(self, backward: Backward, grad: Tensor, saved: Saved) -> tuple[Tensor, Tensor]:
        return backward.kernels.swish_backward(
            grad, pop(saved), self.dropout, backward.sums.get(f"{self.name}.up.bias")
        )


@dataclass(frozen=True)
class Attention:
    """With `positions`, the encodings of the layout's offsets, it has the weights `positions`, `u` and `v` too."""

    name: str
    layout: Layout
    heads: int
    positions: Tensor | None
    dropout: Dropout

    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, saved: Saved | None) -> Tensor:
        projected = None if self.positions is None else F.linear(self.positions, weights["positions"])
        relative = _relative(projected, weights)
        context, kept = kernels.attention(x, relative, self.layout, self.heads, self.dropout, saved is not None)
        if saved is not None:
            saved += [x, context, projected, kept]
        return context

    def backward(self, backward: Backward, grad: Tensor, saved: Saved) -> tuple[Tensor, Tensor]:
        kept, relative, context, qkv = saved.pop(), _relative(saved.pop(), backward.weights), pop(saved), pop(saved)
        sums = AttentionSums(*map(backward.sums.get, (f"{self.name}.up.bias", "u", "v")))
        grad_qkv, grad_positions = backward.kernels.attention_backward(
            grad, qkv, kept, relative, self.layout, self.heads, self.dropout, sums
        )
        if grad_positions is not None:
            backward.add_matrix_gradient("positions", grad_positions, self.positions)
        return grad_qkv, context


def _relative(projected: Tensor | None, weights: Tensors) -> Relative | None:
    return None if projected is None else Relative(projected, weights["u"], weights["v"])


@dataclass(frozen=True)
class Layer:
    """Its weights are its branches', and `out.norm.weight` and `out.norm.bias`."""

    branches: list[Branch]
    eps: float

    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, saved: Saved | None) -> Tensor:
        product = epilogue = None
        for branch in self.branches:
            name = branch.middle.name
            up, down = weights[f"{name}.up.weight"], weights[f"{name}.down.weight"]
            x, normed = kernels.residual_norm(x, product, epilogue, norm_of(weights, name, branch.eps), up.dtype)
            if saved is not None:
                saved.append(x)
            projected = F.linear(normed, up, weights.get(f"{name}.up.bias"))
            product = F.linear(branch.middle.forward(kernels, projected, weights, saved), down)
            epilogue = _epilogue(branch, weights)
        x, normed = kernels.residual_norm(x, product, epilogue, norm_of(weights, "out", self.eps), x.dtype)
        if saved is not None:
            saved.append(x)
        return normed

    def backward(
        self, kernels: Kernels, grad: Tensor, x: Tensor, weights: Tensors, saved: Saved, needed: Collection[str]
    ) -> Tensors:
        summed = {name: weight for name, weight in weights.items() if not name.endswith(_MATRICES)}
        backward = Backward(kernels, weights, PartialSums(summed, kernels.sum_parts(x.shape[0])), {}, needed)
        earlier = [None, *self.branches]
        grad_x, grad_product, _ = _norm_backward(backward, "out", self.eps, grad, None, pop(saved), earlier.pop())
        for branch in reversed(self.branches):
            name = branch.middle.name
            assert grad_product is not None
            grad_hidden = torch.mm(grad_product, weights[f"{name}.down.weight"])
            grad_projected, hidden = branch.middle.backward(backward, grad_hidden, saved)
            backward.add_matrix_gradient(f"{name}.down.weight", grad_product, hidden)
            grad_normed = torch.mm(grad_projected, weights[f"{name}.up.weight"])
            grad_x, grad_product, normed = _norm_backward(
                backward, name, branch.eps, grad_normed, grad_x, pop(saved), earlier.pop()
            )
            backward.add_matrix_gradient(f"{name}.up.weight", grad_projected, normed)
        return backward.gradients | backward.sums.totals(x.dtype) | {INPUT: grad_x}


_MATRICES = (".up.weight", ".down.weight", "positions")


def _norm_backward(
    backward: Backward,
    name: str,
    eps: float,
    grad_normed: Tensor,
    grad_residual: Tensor | None,
    residual: Tensor,
    earlier: Branch | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Back through the norm of `name`, and through the epilogue of the branch before it."""
    return backward.kernels.residual_norm_backward(
        grad_normed,
        grad_residual,
        residual,
        None if earlier is None else _epilogue(earlier, backward.weights),
        norm_of(backward.weights, name, eps),
        backward.affine_sums(f"{name}.norm"),
        None if earlier is None else backward.sums.get(f"{earlier.middle.name}.down.bias"),
        f"{name}.up.weight" in backward.needed,
    )


def _epilogue(branch: Branch, weights: Tensors) -> Epilogue:
    name = branch.middle.name
    return Epilogue(
        weights.get(f"{name}.down.bias"), branch.dropout, branch.factor, weights[f"{name}.down.weight"].dtype
    )


def norm_of(weights: Tensors, name: str, eps: float) -> Norm:
    return Norm(weights[f"{name}.norm.weight"], weights[f"{name}.norm.bias"], eps)


def pop(saved: Saved) -> Tensor:
    tensor = saved.pop()
    assert tensor is not None
    return tensor
