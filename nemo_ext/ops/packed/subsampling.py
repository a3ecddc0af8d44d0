"""Convolutional subsampling of one `Piece` of a batch, up to its last ReLU."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from nemo_ext.ops.packed.function import INPUT, Saved, Tensors, pop
from nemo_ext.ops.packed.layout import Piece
from nemo_ext.ops.packed.operands import Affine
from nemo_ext.ops.packed.reference import (
    REFERENCE,
    Kernels,
    stem_backward_with_input,
    strided_conv,
    strided_conv_backward,
)


@dataclass(frozen=True)
class Subsampling:
    """`[time, mels]` to `[frames, channels, bands]`.

    Its weights are the `.weight` and `.bias` of `strided0`, `strided1` and so on, and of a `pointwise1` and so on
    after each convolution that is depthwise. The first convolution's result, the largest, is never kept.
    """

    piece: Piece
    padding: int
    before_collective: tuple[str, ...] = ()

    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, saved: Saved | None) -> Tensor:
        saved, gaps = [] if saved is None else saved, self.piece.gaps
        kernels, first = self._kernels_for(kernels, weights), _affine(weights, "strided0")
        if len(gaps) == 1:
            x = strided_conv(x[..., None], first, self.padding)
        for stage in range(1, len(gaps)):
            conv = _affine(weights, f"strided{stage}")
            if stage == 1:
                x = kernels.stem(x, first, conv, gaps[stage], self.padding)
            else:
                saved.append(x)
                x = kernels.relu_conv(x, conv, gaps[stage], self.padding)
            if f"pointwise{stage}.weight" in weights:
                saved.append(x)
                x = F.linear(x, *_affine(weights, f"pointwise{stage}"))
        return x.mT.index_select(0, self.piece.places)

    def backward(
        self, kernels: Kernels, grad: Tensor, x: Tensor, weights: Tensors, saved: Saved, needed: Collection[str]
    ) -> Iterator[Tensors]:
        gaps, needs_x, gradients, grad_x = self.piece.gaps, INPUT in needed, dict[str, Affine](), None
        grad = grad.new_zeros(len(x) >> len(gaps), *grad.mT.shape[1:]).index_put_((self.piece.places,), grad.mT)
        kernels, first = self._kernels_for(kernels, weights), _affine(weights, "strided0")
        for stage in reversed(range(1, len(gaps))):
            strided, pointwise = f"strided{stage}", f"pointwise{stage}"
            if f"{pointwise}.weight" in weights:
                grad, gradients[pointwise] = _linear_backward(grad, pop(saved), weights, pointwise)
            operands = (_affine(weights, strided), gaps[stage], self.padding)
            if stage == 1 and needs_x:
                grad_x, gradients["strided0"], gradients[strided] = stem_backward_with_input(
                    kernels, grad, x, first, *operands, needs_x
                )
            elif stage == 1:
                gradients["strided0"], gradients[strided] = kernels.stem_backward(grad, x, first, *operands)
            else:
                grad, gradients[strided] = kernels.relu_conv_backward(grad, pop(saved), *operands)
        if len(gaps) == 1:
            grad_x, gradients["strided0"] = strided_conv_backward(grad, x[..., None], first, self.padding, needs_x)
        named = {f"{name}.{kind}": value for name, pair in gradients.items() for kind, value in pair._asdict().items()}
        yield named if grad_x is None else named | {INPUT: grad_x.reshape(x.shape)}

    def _kernels_for(self, kernels: Kernels, weights: Tensors) -> Kernels:
        """Convolutions that are not depthwise are matrix products, which torch does best."""
        convs = [_affine(weights, f"strided{stage}") for stage in range(len(self.piece.gaps))]
        return kernels if all(conv.weight.shape[1] == 1 and conv.bias is not None for conv in convs) else REFERENCE


def _affine(weights: Tensors, name: str) -> Affine:
    return Affine(weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def _linear_backward(grad: Tensor, x: Tensor, weights: Tensors, name: str) -> tuple[Tensor, Affine]:
    grad, weight = grad.flatten(0, -2), weights[f"{name}.weight"]
    return (grad @ weight).view(x.shape), Affine(grad.T @ x.flatten(0, -2), grad.sum(0))
