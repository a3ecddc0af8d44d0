"""A Conformer layer: four branches on the residual stream, and a last layer norm.

A branch is a layer norm, an up projection, its own *middle*, and a down projection. It saves the residual stream and
the up projection's result. From those the backward kernels recompute the norm, the activation and dropout.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from nemo_ext.ops.packed.function import INPUT, Saved, Tensors, pop
from nemo_ext.ops.packed.layout import Layout
from nemo_ext.ops.packed.operands import (
    Affine,
    AttentionSums,
    Dropout,
    Epilogue,
    Norm,
    PartialSums,
    Relative,
)
from nemo_ext.ops.packed.products import Product, ProductGradients
from nemo_ext.ops.packed.reference import Kernels

# The name suffixes of the weights whose gradients are matrix products. Every other is a sum over the frames.
_MATRICES = (".up.weight", ".down.weight", "positions", ".A", ".B")
AFTER_BATCH_NORM = ("conv.down.", "feed_forward2.", "out.")


class Backward(NamedTuple):
    """The state of a layer's backward pass. Matrices' gradients go to `products`, and all others to `sums`."""

    kernels: Kernels
    weights: Tensors
    sums: PartialSums
    products: ProductGradients
    needed: Collection[str]

    def affine_sums(self, name: str) -> Affine:
        return Affine(self.sums[f"{name}.weight"], self.sums.get(f"{name}.bias"))


class Middle(Protocol):
    """What a branch does between its two products."""

    @property
    def name(self) -> str:
        """The prefix of the names of the branch's weights."""

    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, saved: Saved | None) -> Tensor: ...

    def backward(
        self, backward: Backward, grad: Tensor, saved: Saved
    ) -> tuple[Tensor | Callable[[], Tensor], Tensor | None]:
        """The gradient of `x`, and the forward result again if a weight needs it. It pops what `forward` saved.

        If that gradient needs a collective, a function that computes it is returned in its place.
        """


class Branch(NamedTuple):
    """Its weights are the `.weight` and `.bias` of `<name>.norm`, `<name>.up` and `<name>.down`, and the middle's.

    Attributes:
        repeats_up: whether backward runs the first product again, so that nothing is saved for the middle. The
            middle must then be a `FeedForward`, which saves only its input.
    """

    up: Product
    middle: Middle
    down: Product
    eps: float
    dropout: Dropout
    factor: float = 1.0
    repeats_up: bool = False

    def norm_linear(
        self, kernels: Kernels, x: Tensor, update: Tensor | None, epilogue: Epilogue | None, weights: Tensors
    ) -> tuple[Tensor, Tensor]:
        """Add the previous branch's `update` to the residual stream. Return that, and `up` of its layer norm."""
        name, dtype = self.middle.name, weights[self.up.weight].dtype
        x, normed = kernels.residual_norm(x, update, epilogue, norm_of(weights, name, self.eps), dtype)
        return x, self.up.forward(kernels, normed, weights, weights.get(f"{name}.up.bias"))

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
    """Self-attention within each row.

    Attributes:
        positions: the encodings of the layout's offsets, if it is relative. It then has the weights `u` and `v` too.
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
            backward.products.add_weight_gradients(self.projection, grad_positions, self.positions)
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
            x, hidden = branch.norm_linear(kernels, x, update, epilogue, weights)
            if saved is not None:
                saved.append(x)
            hidden = branch.middle.forward(kernels, hidden, weights, None if branch.repeats_up else saved)
            update, epilogue = branch.down.forward(kernels, hidden, weights), branch.epilogue(weights)
        x, normed = kernels.residual_norm(x, update, epilogue, norm_of(weights, "out", self.eps), x.dtype)
        if saved is not None:
            saved.append(x)
        return normed

    def backward(
        self, kernels: Kernels, grad: Tensor, x: Tensor, weights: Tensors, saved: Saved, needed: Collection[str]
    ) -> Iterator[Tensors]:
        summed = {name: weight for name, weight in weights.items() if not name.endswith(_MATRICES)}
        sums, products = PartialSums(summed, kernels.sum_parts(x.shape[0])), ProductGradients(kernels, weights, needed)
        backward = Backward(kernels, weights, sums, products, needed)
        earlier = [None, *self.branches]

        def norm_backward(
            name: str, eps: float, grad_normed: Tensor, grad_residual: Tensor | None, needs_normed: bool
        ) -> tuple[Tensor, Tensor | None, Tensor | None]:
            """Backward through a layer norm, and through the epilogue of the branch before it."""
            branch = earlier.pop()
            epilogue = None if branch is None else branch.epilogue(weights)
            bias_sums = None if branch is None else sums.get(f"{branch.middle.name}.down.bias")
            norm, norm_sums = norm_of(weights, name, eps), backward.affine_sums(f"{name}.norm")
            return kernels.residual_norm_backward(
                grad_normed, grad_residual, pop(saved), epilogue, norm, norm_sums, bias_sums, needs_normed
            )

        grad_x, grad_update, _ = norm_backward("out", self.eps, grad, None, False)
        for branch in reversed(self.branches):
            assert grad_update is not None
            if branch.repeats_up:
                residual = pop(saved)
                saved += branch.norm_linear(kernels, residual, None, None, weights)
            grad_hidden, hidden = branch.middle.backward(
                backward, products.input_gradient(branch.down, grad_update), saved
            )
            products.add_weight_gradients(branch.down, grad_update, hidden)
            if not isinstance(grad_hidden, Tensor):
                ready = products.gradients | sums.totals(x.dtype)
                yield {name: gradient for name, gradient in ready.items() if name.startswith(AFTER_BATCH_NORM)}
                products.gradients.clear()
                grad_hidden = grad_hidden()
            grad_normed = products.input_gradient(branch.up, grad_hidden)
            grad_x, grad_update, normed = norm_backward(
                branch.middle.name, branch.eps, grad_normed, grad_x, branch.up.needs_input(needed)
            )
            products.add_weight_gradients(branch.up, grad_hidden, normed)
        is_frozen = summed.keys().isdisjoint(needed)
        yield products.gradients | ({} if is_frozen else sums.totals(x.dtype)) | {INPUT: grad_x}


def norm_of(weights: Tensors, name: str, eps: float) -> Norm:
    return Norm(weights[f"{name}.norm.weight"], weights[f"{name}.norm.bias"], eps)
