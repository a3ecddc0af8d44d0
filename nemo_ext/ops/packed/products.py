"""A layer's matrix products, with the low-rank terms that LoRA (Hu et al., 2021) adds to them."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_ext.ops.packed.function import Tensors
from nemo_ext.ops.packed.operands import Dropout
from nemo_ext.ops.packed.reference import Kernels


class LowRank(NamedTuple):
    """Adds `scale * dropout(x) @ A.T @ B.T` to some columns of a product. `a` and `b` are the names of A and B."""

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
            narrow = F.linear(term.dropped(kernels, x), weights[term.a])
            y[:, term.columns].addmm_(narrow, weights[term.b].t(), alpha=term.scale)
        return y

    def input_gradient(self, kernels: Kernels, grad: Tensor, weights: Tensors) -> Tensor:
        grad_x = torch.mm(grad, weights[self.weight])
        for term in self.low_ranks:
            grad_narrow = torch.mm(grad[:, term.columns], weights[term.b])
            if term.dropout.seeds is None:
                grad_x.addmm_(grad_narrow, weights[term.a], alpha=term.scale)
            else:
                grad_x.add_(term.dropped(kernels, torch.mm(grad_narrow, weights[term.a])), alpha=term.scale)
        return grad_x

    def needs_input(self, needed: Collection[str]) -> bool:
        """Whether `add_weight_gradients` has anything to do."""
        return self.weight in needed or bool(self.low_ranks)

    def add_weight_gradients(
        self, gradients: Tensors, kernels: Kernels, grad: Tensor, x: Tensor, weights: Tensors, needed: Collection[str]
    ) -> None:
        if self.weight in needed:
            gradients[self.weight] = torch.mm(grad.t(), x)
        for term in self.low_ranks:
            own, dropped = grad[:, term.columns], term.dropped(kernels, x)
            gradients[term.a] = _scaled_product(torch.mm(own, weights[term.b]).t(), dropped, term.scale)
            gradients[term.b] = _scaled_product(own.t(), F.linear(dropped, weights[term.a]), term.scale)


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1]).addmm_(left, right, beta=0, alpha=scale)
