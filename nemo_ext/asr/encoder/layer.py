"""One of stock's `ConformerLayer`s, run on packed frames."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from nemo.collections.asr.parts.submodules.conformer_modules import ConformerLayer
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from nemo_ext.asr.encoder.batch import PackedBatch, weights_of
from nemo_ext.asr.encoder.normalized_convolution import NormalizedConvolution
from nemo_ext.ops.packed.attention import attend_with_sdpa
from nemo_ext.ops.packed.kernels import Affine, Relative
from nemo_ext.ops.packed.projections import Closing, normalize_and_project, project_and_add


class PackedLayer:
    """`layer` for one batch. Calling it again repeats the pass, for recomputation, and updates no statistics.

    Args:
        positions: the relative positions' encodings, or None under `abs_pos`.
    """

    def __init__(self, layer: ConformerLayer, batch: PackedBatch, positions: Tensor | None) -> None:
        self.layer, self.batch, self.positions = layer, batch, positions
        self.convolution = NormalizedConvolution(layer.conv, batch)

    def __call__(self, x: Tensor) -> Tensor:
        layer, conv = self.layer, self.layer.conv
        first, second = layer.feed_forward1, layer.feed_forward2
        modules = [first.linear1, first.linear2, second.linear1, second.linear2]
        modules += [conv.pointwise_conv1, conv.depthwise_conv, conv.pointwise_conv2]
        weights = weights_of(modules, self.batch.precision.products)
        x = self._add_feed_forward(x, layer.norm_feed_forward1, first.dropout, *weights[:2])
        x = self._add_attention(x)
        x = self._add_convolution(x, *weights[4:])
        x = self._add_feed_forward(x, layer.norm_feed_forward2, second.dropout, *weights[2:4])
        return layer.norm_out(x)

    def _add_feed_forward(self, x: Tensor, norm: nn.LayerNorm, dropout: nn.Dropout, up: Affine, down: Affine) -> Tensor:
        closing = Closing(True, _rate(dropout), _rate(self.layer.dropout), self.layer.fc_factor)
        return project_and_add(x, _open(x, norm, [up]), down, closing, self.batch.kernels)

    def _add_attention(self, x: Tensor) -> Tensor:
        block, dtype = self.layer.self_attn, self.batch.precision.attention
        modules = [block.linear_q, block.linear_k, block.linear_v, block.linear_out]
        weights = weights_of(modules if self.positions is None else [*modules, block.linear_pos], dtype)
        qkv, relative, rows = _open(x, self.layer.norm_self_att, weights[:3]), None, self.batch.rows(block.h)
        if self.positions is not None:
            biases = torch.stack([block.pos_bias_v, block.pos_bias_u]).to(dtype)
            relative = Relative(F.linear(self.positions, *weights[4]), biases)
        if block.use_pytorch_sdpa:
            with sdpa_kernel(block.use_pytorch_sdpa_backends) if block.use_pytorch_sdpa_backends else nullcontext():
                context = attend_with_sdpa(qkv, relative, rows.grouping, block.dropout_rate if block.training else 0.0)
        else:
            context = self.batch.kernels.attend(qkv, relative, rows, _rate(block.dropout))
        closing = Closing(False, 0.0, _rate(self.layer.dropout))
        return project_and_add(x, context, weights[3], closing, self.batch.kernels)

    def _add_convolution(self, x: Tensor, up: Affine, depthwise: Affine, down: Affine) -> Tensor:
        hidden = self.convolution(_open(x, self.layer.norm_conv, [_as_matrix(up)]), depthwise)
        closing = Closing(True, 0.0, _rate(self.layer.dropout))
        return project_and_add(x, hidden, _as_matrix(down), closing, self.batch.kernels)


def _open(x: Tensor, norm: nn.LayerNorm, linears: list[Affine]) -> Tensor:
    return normalize_and_project(x, weights_of([norm], x.dtype)[0], norm.eps, linears)


def _as_matrix(pointwise: Affine) -> Affine:
    return Affine(pointwise.weight.flatten(1), pointwise.bias)


def _rate(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0
