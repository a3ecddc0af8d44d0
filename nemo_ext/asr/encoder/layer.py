"""One of stock's `ConformerLayer`s, run on packed frames."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from nemo.collections.asr.parts.submodules.conformer_modules import ConformerFeedForward, ConformerLayer
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from nemo_ext.asr.encoder.batch import PackedBatch, weights_of
from nemo_ext.asr.encoder.normalized_convolution import NormalizedConvolution
from nemo_ext.ops.packed.attention import Relative, attend, attend_with_sdpa
from nemo_ext.ops.packed.kernels import Affine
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
        layer = self.layer
        x = self._add_feed_forward(x, layer.norm_feed_forward1, layer.feed_forward1)
        x = self._add_attention(x)
        x = self._add_convolution(x)
        x = self._add_feed_forward(x, layer.norm_feed_forward2, layer.feed_forward2)
        return layer.norm_out(x)

    def _add_feed_forward(self, x: Tensor, norm: nn.LayerNorm, block: ConformerFeedForward) -> Tensor:
        hidden = _open(x, norm, [block.linear1], self.batch.precision.products)
        closing = Closing(True, _rate(block.dropout), _rate(self.layer.dropout), self.layer.fc_factor)
        return self._close(x, hidden, block.linear2, closing)

    def _add_attention(self, x: Tensor) -> Tensor:
        block, dtype = self.layer.self_attn, self.batch.precision.attention
        qkv = _open(x, self.layer.norm_self_att, [block.linear_q, block.linear_k, block.linear_v], dtype)
        relative, grouping = None, self.batch.grouping(block.h)
        if self.positions is not None:
            biases = torch.stack([block.pos_bias_v, block.pos_bias_u]).to(dtype)
            relative = Relative(F.linear(self.positions, *weights_of(block.linear_pos, dtype)), biases)
        if block.use_pytorch_sdpa:
            with sdpa_kernel(block.use_pytorch_sdpa_backends) if block.use_pytorch_sdpa_backends else nullcontext():
                context = attend_with_sdpa(qkv, relative, grouping, block.dropout_rate if block.training else 0.0)
        else:
            context = attend(qkv, relative, grouping, _rate(block.dropout), self.batch.kernels)
        return self._close(x, context, block.linear_out, Closing(False, 0.0, _rate(self.layer.dropout)))

    def _add_convolution(self, x: Tensor) -> Tensor:
        block = self.layer.conv
        gated = _open(x, self.layer.norm_conv, [block.pointwise_conv1], self.batch.precision.products)
        closing = Closing(True, 0.0, _rate(self.layer.dropout))
        return self._close(x, self.convolution(gated), block.pointwise_conv2, closing)

    def _close(self, residual: Tensor, x: Tensor, linear: nn.Module, closing: Closing) -> Tensor:
        return project_and_add(residual, x, _as_matrix(linear, x.dtype), closing, self.batch.kernels)


def _open(x: Tensor, norm: nn.LayerNorm, linears: list[nn.Module], dtype: torch.dtype) -> Tensor:
    return normalize_and_project(x, weights_of(norm, x.dtype), norm.eps, [_as_matrix(each, dtype) for each in linears])


def _as_matrix(module: nn.Module, dtype: torch.dtype) -> Affine:
    """A linear layer, or a pointwise convolution as one."""
    weight, bias = weights_of(module, dtype)
    return Affine(weight.flatten(1), bias)


def _rate(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0
