"""A Conformer layer: four branches on the residual stream, and a last layer norm.

A branch is a layer norm, an up projection, its own *middle*, and a down projection. It saves the residual stream and
the up projection's result. From those the backward kernels recompute the norm, the activation and dropout.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from nemo_ext.ops.packed.function import INPUT, Saved, Tensors, pop
from nemo_ext.ops.packed.layout import Layout
from nemo_ext.ops.packed.operands import (
    Affine,
    AttentionSums,
    BatchNormGradient,
    Dropout,
    Epilogue,
    Norm,
    PartialSums,
    Relative,
    RunningStatistics,
)
from nemo_ext.ops.packed.reference import Kernels, split_moments

# The name suffixes of the weights whose gradients are matrix products. Every other is a sum over the frames.
_MATRICES = (".up.weight", ".down.weight", "positions", ".A", ".B")
AFTER_BATCH_NORM = ("conv.down.", "feed_forward2.", "out.")


class LowRank(NamedTuple):
    """A LoRA term (Hu et al., 2021): it adds `scale * dropout(x) @ A.T @ B.T` to some columns of a product.

    `a` and `b` are the names of A and B.
    """

    a: str
    b: str
    columns: slice
    scale: float
    dropout: Dropout

    def dropped(self, kernels: Kernels, x: Tensor) -> Tensor:
        return x if self.dropout.seeds is None else kernels.drop(x, self.dropout)


class Product(NamedTuple):
    """`x @ W.T` and its low-rank terms, where `weight` is the name of W. It keeps nothing for backward."""

    weight: str
    low_ranks: Sequence[LowRank] = ()

    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, bias: Tensor | None = None) -> Tensor:
        y = F.linear(x, weights[self.weight], bias)
        for term in self.low_ranks:
            low_rank = F.linear(term.dropped(kernels, x), weights[term.a])
            y[:, term.columns].addmm_(low_rank, weights[term.b].t(), alpha=term.scale)
        return y

    def needs_input(self, needed: Collection[str]) -> bool:
        """Whether the gradients of its weights need `x`."""
        return self.weight in needed or bool(self.low_ranks)


class ProductGradients:
    """The backward pass of a layer's products.

    Attributes:
        gradients: the weights' gradients that have been computed so far.
    """

    def __init__(self, kernels: Kernels, weights: Tensors, needed: Collection[str]) -> None:
        self._kernels, self._weights, self._needed = kernels, weights, needed
        self._low_rank_gradients: Tensors = {}
        self.gradients: Tensors = {}

    def input_gradient(self, product: Product, grad: Tensor) -> Tensor:
        grad_x = torch.mm(grad, self._weights[product.weight])
        for term in product.low_ranks:
            grad_low_rank, a = self._low_rank_gradient(term, grad), self._weights[term.a]
            if term.dropout.seeds is None:
                grad_x.addmm_(grad_low_rank, a, alpha=term.scale)
            else:
                grad_x.add_(term.dropped(self._kernels, torch.mm(grad_low_rank, a)), alpha=term.scale)
        return grad_x

    def add_weight_gradients(self, product: Product, grad: Tensor, x: Tensor | None) -> None:
        """`x` is the product's input, or None if none of its weights needs a gradient."""
        if x is None:
            return
        if product.weight in self._needed:
            self.gradients[product.weight] = torch.mm(grad.t(), x)
        for term in product.low_ranks:
            dropped = term.dropped(self._kernels, x)
            low_rank = F.linear(dropped, self._weights[term.a])
            self.gradients[term.a] = _scaled_product(self._low_rank_gradient(term, grad).t(), dropped, term.scale)
            self.gradients[term.b] = _scaled_product(grad[:, term.columns].t(), low_rank, term.scale)

    def _low_rank_gradient(self, term: LowRank, grad: Tensor) -> Tensor:
        """The gradient of `dropout(x) @ A.T`, before the scale. It is cached, since those of `x` and A both use it."""
        if term.a not in self._low_rank_gradients:
            self._low_rank_gradients[term.a] = torch.mm(grad[:, term.columns], self._weights[term.b])
        return self._low_rank_gradients[term.a]


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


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


@dataclass
class _Convolution:
    """The middle of the convolution branch: GLU, the depthwise convolution, a norm and Swish.

    Its own weights are the `.weight` and `.bias` of `depthwise` and of `depthwise.norm`.
    """

    name: str
    layout: Layout
    left: int
    eps: float

    def _convolve(
        self, kernels: Kernels, x: Tensor, weights: Tensors, with_moments: bool
    ) -> tuple[Tensor, Tensor | None]:
        return kernels.gated_depthwise(
            x, _depthwise(weights), self.left, self.layout, self.eps if with_moments else None
        )

    def _convolve_backward(
        self, backward: Backward, grad: Tensor, x: Tensor, batch_norm: BatchNormGradient | None
    ) -> Tensor:
        sums = backward.affine_sums("depthwise"), backward.sums.get(f"{self.name}.up.bias")
        return backward.kernels.gated_depthwise_backward(
            grad, x, _depthwise(backward.weights), self.left, self.layout, batch_norm, *sums
        )


def _depthwise(weights: Tensors) -> Affine:
    return Affine(weights["depthwise.weight"], weights.get("depthwise.bias"))


class LayerNormConvolution(_Convolution):
    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, saved: Saved | None) -> Tensor:
        conv_out, _ = self._convolve(kernels, x, weights, False)
        if saved is not None:
            saved += [x, conv_out]
        return kernels.swish(self._normed(kernels, conv_out, weights), Dropout())

    def backward(self, backward: Backward, grad: Tensor, saved: Saved) -> tuple[Tensor, Tensor]:
        conv_out, x, kernels, weights = pop(saved), pop(saved), backward.kernels, backward.weights
        grad, hidden = kernels.swish_backward(grad, self._normed(kernels, conv_out, weights), Dropout(), None)
        norm, sums = norm_of(weights, "depthwise", self.eps), backward.affine_sums("depthwise.norm")
        grad, _, _ = kernels.residual_norm_backward(grad, None, conv_out, None, norm, sums, None, False)
        return self._convolve_backward(backward, grad, x, None), hidden

    def _normed(self, kernels: Kernels, conv_out: Tensor, weights: Tensors) -> Tensor:
        return kernels.residual_norm(conv_out, None, None, norm_of(weights, "depthwise", self.eps), conv_out.dtype)[1]


@dataclass
class BatchNormConvolution(_Convolution):
    """With `ranks`, it makes the same collectives as torch's `SyncBatchNorm`, so other ranks may run that instead.

    Attributes:
        running: given in training. The first forward pass updates them, and a recomputation does not.
        statistics: the moments to normalize by. In training, the first forward pass computes them.
        own_statistics: this rank's part of them.
    """

    running: RunningStatistics | None = None
    ranks: dist.ProcessGroup | None = None
    statistics: Tensor | None = None
    own_statistics: Tensor | None = None

    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, saved: Saved | None) -> Tensor:
        conv_out, parts = self._convolve(kernels, x, weights, self.running is not None)
        if saved is not None:
            saved += [x, conv_out]
        statistics = self._statistics(kernels, parts)
        return kernels.norm_swish(conv_out, len(x), statistics, norm_of(weights, "depthwise", self.eps))

    def backward(self, backward: Backward, grad: Tensor, saved: Saved) -> tuple[Tensor | Callable[[], Tensor], Tensor]:
        conv_out, x, norm = pop(saved), pop(saved), norm_of(backward.weights, "depthwise", self.eps)
        assert self.statistics is not None
        grad, hidden, own_totals = backward.kernels.norm_swish_backward(
            grad, conv_out, self.statistics, norm, backward.affine_sums("depthwise.norm")
        )
        batch_norm = BatchNormGradient(
            conv_out, self.statistics, norm.weight, None if self.running is None else own_totals
        )
        if self.ranks is None:
            return self._convolve_backward(backward, grad, x, batch_norm), hidden

        def across_ranks() -> Tensor:
            totals = own_totals.clone()
            # Torch reduces only if something before the norm needs a gradient.
            if not all(name.startswith(("depthwise.norm.", *AFTER_BATCH_NORM)) for name in backward.needed):
                dist.all_reduce(totals, group=self.ranks)
            grad_x = self._convolve_backward(backward, grad, x, batch_norm._replace(totals=totals))
            if "depthwise.bias" in backward.needed:
                backward.sums["depthwise.bias"][0] = self._own_bias_gradient(own_totals, totals) * norm.weight
            return grad_x

        return across_ranks, hidden

    def _statistics(self, kernels: Kernels, parts: Tensor | None) -> Tensor:
        if parts is not None and parts.requires_grad:
            if self.ranks is not None:
                raise RuntimeError(
                    "SyncBatchNorm has no second derivative, so a gradient with create_graph=True would be wrong. Use "
                    "sync_batchnorm=false; or, to run stock's code all the same, NEMO_EXT=-encoder."
                )
            return kernels.merge_moments(parts, self.eps, None)
        if self.statistics is None:
            assert parts is not None
            if self.ranks is not None:
                self.own_statistics = kernels.merge_moments(parts, self.eps, None)
                parts = _gather(self.own_statistics, self.ranks)
            self.statistics = kernels.merge_moments(parts, self.eps, self.running)
        return self.statistics

    def _own_bias_gradient(self, own_totals: Tensor, totals: Tensor) -> Tensor:
        """This rank's gradient of the convolution's bias, not yet multiplied by the norm's weight.

        Batch norm cancels that bias, but only the sum over the ranks is zero.
        """
        assert self.statistics is not None and self.own_statistics is not None
        mean, inverse_deviation, count = split_moments(self.statistics)
        own_mean, _, own_count = split_moments(self.own_statistics)
        sum_dy, sum_dy_xmu = totals.view(2, -1)
        through_statistics = torch.addcmul(sum_dy, own_mean - mean, sum_dy_xmu * inverse_deviation.square())
        return (own_totals[: len(mean)] - through_statistics * (own_count / count)) * inverse_deviation


def _gather(moments: Tensor, ranks: dist.ProcessGroup) -> Tensor:
    gathered = moments.new_empty(ranks.size(), len(moments))
    if ranks._get_backend_name() == "gloo":
        dist.all_gather(list(gathered), moments, ranks)
    else:
        # Torch 2.13 renamed it, and warns of the old name.
        getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(gathered.view(1, -1), moments, ranks)
    return gathered
