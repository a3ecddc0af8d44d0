"""A layer's matrix products, with their LoRA terms, and the gradients of both."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_ext.ops.packed.function import Tensors
from nemo_ext.ops.packed.operands import (
    Dropout,
)
from nemo_ext.ops.packed.reference import Kernels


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
