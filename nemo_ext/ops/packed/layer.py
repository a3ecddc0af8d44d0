"""A Conformer layer: four branches on the residual stream, and a last layer norm.

A branch is a layer norm, a product up, its own middle, and a product down. It keeps the residual stream and the first
product, from which the backward kernels rebuild the norm's result, the activation and dropout.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from nemo_ext.ops.packed.function import INPUT, Saved, Tensors, pop
from nemo_ext.ops.packed.layout import Layout
from nemo_ext.ops.packed.operands import Affine, AttentionSums, Dropout, Epilogue, Norm, Relative
from nemo_ext.ops.packed.products import Product
from nemo_ext.ops.packed.reference import Kernels
from nemo_ext.ops.packed.sums import PartialSums

# The names of the weights whose gradients are products. Every other gradient is a sum over the frames.
_MATRICES = (".up.weight", ".down.weight", "positions", ".A", ".B")
AFTER_BATCH_NORM = ("conv.down.", "feed_forward2.", "out.")


class Backward(NamedTuple):
    """A layer's backward pass under way. Matrices' gradients go to `gradients`, and all others to `sums`."""

    kernels: Kernels
    weights: Tensors
    sums: PartialSums
    gradients: Tensors
    needed: Collection[str]

    def affine_sums(self, name: str) -> Affine:
        return Affine(self.sums[f"{name}.weight"], self.sums.get(f"{name}.bias"))

    def add_weight_gradients(self, product: Product, grad: Tensor, x: Tensor | None) -> None:
        if x is not None:
            product.add_weight_gradients(self.gradients, self.kernels, grad, x, self.weights, self.needed)


class Middle(Protocol):
    """What a branch does between its two products."""

    @property
    def name(self) -> str:
        """What the names of the branch's weights begin with."""

    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, saved: Saved | None) -> Tensor: ...

    def backward(
        self, backward: Backward, grad: Tensor, saved: Saved
    ) -> tuple[Tensor | Callable[[], Tensor], Tensor | None]:
        """The gradient of `x`, and the forward result again if a weight needs it. It pops what `forward` saved.

        If that gradient takes a collective, it returns a function that makes it.
        """


class Branch(NamedTuple):
    """Its weights are the `.weight` and `.bias` of `<name>.norm`, `<name>.up` and `<name>.down`, and the middle's."""

    up: Product
    middle: Middle
    down: Product
    eps: float
    dropout: Dropout
    factor: float = 1.0

    def epilogue(self, weights: Tensors) -> Epilogue:
        bias = weights.get(f"{self.middle.name}.down.bias")
        return Epilogue(bias, self.dropout, self.factor, weights[self.down.weight].dtype)


class FeedForward(NamedTuple):
    name: str
    dropout: Dropout

    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, saved: Saved | None) -> Tensor:
        if saved is not None:
            saved.append(x)
        return kernels.swish(x, self.dropout)

    def backward(self, backward: Backward, grad: Tensor, saved: Saved) -> tuple[Tensor, Tensor]:
        bias_sums = backward.sums.get(f"{self.name}.up.bias")
        return backward.kernels.swish_backward(grad, pop(saved), self.dropout, bias_sums)


class Attention(NamedTuple):
    """With `positions`, the encodings of the layout's offsets, it has the weights `u` and `v` too.

    Attributes:
        keeps_context: false if the product after it is frozen, since only that one's gradient reads the context.
    """

    name: str
    layout: Layout
    heads: int
    dropout: Dropout
    positions: Tensor | None
    projection: Product
    keeps_context: bool = True

    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, saved: Saved | None) -> Tensor:
        projected = None if self.positions is None else self.projection.forward(kernels, self.positions, weights)
        relative = _relative(projected, weights)
        context, kept = kernels.attention(x, relative, self.layout, self.heads, self.dropout, saved is not None)
        if saved is not None:
            saved += [x, context if self.keeps_context else None, projected, kept]
        return context

    def backward(self, backward: Backward, grad: Tensor, saved: Saved) -> tuple[Tensor, Tensor | None]:
        kept, relative, context, qkv = saved.pop(), _relative(saved.pop(), backward.weights), saved.pop(), pop(saved)
        sums = AttentionSums(*map(backward.sums.get, (f"{self.name}.up.bias", "u", "v")))
        grad_qkv, grad_positions = backward.kernels.attention_backward(
            grad, qkv, kept, relative, self.layout, self.heads, self.dropout, sums
        )
        if grad_positions is not None:
            backward.add_weight_gradients(self.projection, grad_positions, self.positions)
        return grad_qkv, context


def _relative(projected: Tensor | None, weights: Tensors) -> Relative | None:
    return None if projected is None else Relative(projected, weights["u"], weights["v"])


@dataclass(frozen=True)
class Layer:
    """Its weights are its branches', and `out.norm.weight` and `out.norm.bias`."""

    branches: list[Branch]
    eps: float
    is_synchronized: bool = False

    @property
    def before_collective(self) -> tuple[str, ...]:
        return AFTER_BATCH_NORM if self.is_synchronized else ()

    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, saved: Saved | None) -> Tensor:
        update = epilogue = None
        for branch in self.branches:
            name, dtype = branch.middle.name, weights[branch.up.weight].dtype
            x, hidden = kernels.residual_norm(x, update, epilogue, norm_of(weights, name, branch.eps), dtype)
            if saved is not None:
                saved.append(x)
            hidden = branch.up.forward(kernels, hidden, weights, weights.get(f"{name}.up.bias"))
            hidden = branch.middle.forward(kernels, hidden, weights, saved)
            update, epilogue = branch.down.forward(kernels, hidden, weights), branch.epilogue(weights)
        x, normed = kernels.residual_norm(x, update, epilogue, norm_of(weights, "out", self.eps), x.dtype)
        if saved is not None:
            saved.append(x)
        return normed

    def backward(
        self, kernels: Kernels, grad: Tensor, x: Tensor, weights: Tensors, saved: Saved, needed: Collection[str]
    ) -> Iterator[Tensors]:
        summed = {name: weight for name, weight in weights.items() if not name.endswith(_MATRICES)}
        backward = Backward(kernels, weights, PartialSums(summed, kernels.sum_parts(x.shape[0])), {}, needed)
        earlier = [None, *self.branches]

        def back_through_norm(
            name: str, eps: float, grad_normed: Tensor, grad_residual: Tensor | None, needs_normed: bool
        ) -> tuple[Tensor, Tensor | None, Tensor | None]:
            """And through the epilogue of the branch before it."""
            branch = earlier.pop()
            epilogue = None if branch is None else branch.epilogue(weights)
            bias_sums = None if branch is None else backward.sums.get(f"{branch.middle.name}.down.bias")
            norm, norm_sums = norm_of(weights, name, eps), backward.affine_sums(f"{name}.norm")
            return kernels.residual_norm_backward(
                grad_normed, grad_residual, pop(saved), epilogue, norm, norm_sums, bias_sums, needs_normed
            )

        grad_x, grad_update, _ = back_through_norm("out", self.eps, grad, None, False)
        for up, middle, down, eps, _, _ in reversed(self.branches):
            assert grad_update is not None
            grad_hidden, hidden = middle.backward(backward, down.input_gradient(kernels, grad_update, weights), saved)
            backward.add_weight_gradients(down, grad_update, hidden)
            if not isinstance(grad_hidden, Tensor):
                ready = backward.gradients | backward.sums.totals(x.dtype)
                yield {name: gradient for name, gradient in ready.items() if name.startswith(AFTER_BATCH_NORM)}
                backward.gradients.clear()
                grad_hidden = grad_hidden()
            grad_normed = up.input_gradient(kernels, grad_hidden, weights)
            grad_x, grad_update, normed = back_through_norm(
                middle.name, eps, grad_normed, grad_x, up.needs_input(needed)
            )
            backward.add_weight_gradients(up, grad_hidden, normed)
        yield backward.gradients | backward.sums.totals(x.dtype) | {INPUT: grad_x}


def norm_of(weights: Tensors, name: str, eps: float) -> Norm:
    return Norm(weights[f"{name}.norm.weight"], weights[f"{name}.norm.bias"], eps)
