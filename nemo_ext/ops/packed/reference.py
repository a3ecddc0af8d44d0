"""The kernels in plain torch, which is their definition. The other backends subclass it.

A forward kernel here is differentiable, which is how second derivatives are taken. A backward kernel may overwrite the
gradient that it is given, and writes each weight's gradient to `sums`, which are `PartialSums`' views.

Batch norm's *moments* are `[2 * channels + 1]`, as `SyncBatchNorm` sends them: the means, the inverse deviations and
the number of frames. Stock counts padded frames, so these do too.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_ext.ops.packed.layout import Gaps, Layout
from nemo_ext.ops.packed.operands import (
    Affine,
    AttentionSums,
    BatchNormGradient,
    Dropout,
    Epilogue,
    Norm,
    Relative,
    RunningStatistics,
    widened,
)

aten = torch.ops.aten

_QUERIES_PER_TILE = 256


class Kernels:
    """The work between a Conformer's matrix products, as pairs of a forward and a backward pass."""

    def sum_parts(self, frames: int) -> int:
        """How many partial sums the backward kernels write for each weight."""
        return 1

    def attention_bytes(self, layout: Layout, heads: int) -> int:
        """The size of what `attention` keeps for its backward pass."""
        return 0

    def conv_frames(self, layout: Layout, left: int) -> int:
        """The most frames that `gated_depthwise` returns."""
        return len(layout.lengths) * layout.padded_length

    def residual_norm(
        self, x: Tensor, branch: Tensor | None, epilogue: Epilogue | None, norm: Norm, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """The residual stream with `branch` added, and its layer norm in `dtype`. It may overwrite `branch`."""
        if branch is not None and epilogue is not None:
            x = self._add_branch(x, branch, epilogue)
        return x, F.layer_norm(widened(x), x.shape[1:], widened(norm.weight), widened(norm.bias), norm.eps).to(dtype)

    def residual_norm_backward(
        self,
        grad_normed: Tensor,
        grad_residual: Tensor | None,
        residual: Tensor,
        epilogue: Epilogue | None,
        norm: Norm,
        norm_sums: Affine,
        bias_sums: Tensor | None,
        needs_normed: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradients of `x` and of the branch, and the layer norm's result again. It overwrites nothing."""
        x, weight, bias, shape = widened(residual), widened(norm.weight), widened(norm.bias), residual.shape[1:]
        normed, mean, inverse_deviation = torch.native_layer_norm(x, shape, weight, bias, norm.eps)
        grad_x, *grad_norm = aten.native_layer_norm_backward(
            grad_normed.to(x.dtype), x, shape, mean, inverse_deviation, weight, bias, [True] * 3
        )
        _write(norm_sums, grad_norm)
        if grad_residual is not None:
            grad_x += grad_residual
        grad_branch = None
        if epilogue is not None:
            grad_branch = self.drop(grad_x, epilogue.dropout, epilogue.factor)
            sum_frames(grad_branch, bias_sums)
            grad_branch = grad_branch.to(epilogue.dtype)
        return grad_x.to(residual.dtype), grad_branch, normed.to(grad_normed.dtype) if needs_normed else None

    def _add_branch(self, x: Tensor, branch: Tensor, epilogue: Epilogue) -> Tensor:
        update = widened(branch) if epilogue.bias is None else widened(branch) + epilogue.bias
        return (x + self.drop(update, epilogue.dropout, epilogue.factor)).to(x.dtype)

    def drop(self, x: Tensor, dropout: Dropout, factor: float = 1.0) -> Tensor:
        """`factor` times dropout of `x`, whose lines are its frames."""
        if dropout.seeds is not None:
            x = x * dropout.keep_mask(torch.arange(len(x), device=x.device), torch.arange(x.shape[1], device=x.device))
        return x * (factor * dropout.scale)

    def swish(self, x: Tensor, dropout: Dropout) -> Tensor:
        """Swish, then dropout."""
        return self.drop(F.silu(widened(x)), dropout).to(x.dtype)

    def swish_backward(
        self, grad: Tensor, x: Tensor, dropout: Dropout, bias_sums: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The gradient of `x`, and the result of `swish` again. `bias_sums` are for a bias that `x` includes."""
        grad_x = aten.silu_backward(self.drop(widened(grad), dropout), widened(x))
        sum_frames(grad_x, bias_sums)
        return grad_x.to(x.dtype), self.swish(x, dropout)

    def attention(
        self, qkv: Tensor, relative: Relative | None, layout: Layout, heads: int, dropout: Dropout, for_backward: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Queries, keys and values side by side, `[frames, 3 * width]`, to the context, `[frames, width]`.

        The second result is whatever else this backend's backward pass needs. Dropout's lines are `[frames, heads]`.
        """
        contexts = [tile.context() for tile in _attention_tiles(qkv, relative, layout, heads, dropout)]
        return torch.cat(contexts).to(qkv.dtype), None

    def attention_backward(
        self,
        grad: Tensor,
        qkv: Tensor,
        kept: Tensor | None,
        relative: Relative | None,
        layout: Layout,
        heads: int,
        dropout: Dropout,
        sums: AttentionSums,
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of `qkv` and of the positions."""
        grad_qkv, grad_relative = (
            torch.zeros_like(widened(qkv)),
            [torch.zeros_like(widened(each)) for each in relative or ()],
        )
        for tile in _attention_tiles(qkv, relative, layout, heads, dropout):
            tile.add_gradients(grad, grad_qkv, grad_relative)
        sum_frames(grad_qkv, sums.qkv_bias)
        if relative is None:
            return grad_qkv.to(qkv.dtype), None
        _write(sums[1:], grad_relative[1:])
        return grad_qkv.to(qkv.dtype), grad_relative[0].to(qkv.dtype)

    def gated_depthwise(
        self, x: Tensor, conv: Affine, left: int, layout: Layout, eps: float | None
    ) -> tuple[Tensor, Tensor | None]:
        """GLU, then a depthwise convolution within each row that looks `left` frames back.

        Given batch norm's `eps`, it also returns the moments of parts of the padded batch, `[parts, moments]`. The
        result then goes on past the real frames, with the padded ones that this backend's backward pass needs.
        """
        conv_out = self._depthwise(F.glu(widened(x)), conv, left, layout, eps is not None).to(x.dtype)
        if eps is None:
            return conv_out, None
        values, count = widened(conv_out), max(len(conv_out), 1)
        mean = values.sum(0) / count
        computed = [mean, ((values - mean).square().sum(0) / count + eps).rsqrt(), mean.new_full([1], len(values))]
        # Every other padded frame sees only zeros, and so equals the bias.
        others = len(layout.lengths) * layout.padded_length - len(values)
        bias = torch.zeros_like(mean) if conv.bias is None else widened(conv.bias)
        bias_moments = [bias, torch.full_like(mean, eps).rsqrt(), mean.new_full([1], others)]
        return conv_out, torch.cat(computed + bias_moments).view(2, -1)

    def gated_depthwise_backward(
        self,
        grad: Tensor,
        x: Tensor,
        conv: Affine,
        left: int,
        layout: Layout,
        batch_norm: BatchNormGradient | None,
        conv_sums: Affine,
        bias_sums: Tensor | None,
    ) -> Tensor:
        """The gradient of `x`, given that of `batch_norm`'s result, or else of the convolution's.

        A batch's own mean cancels the convolution's bias, so that gets a gradient of zero.
        """
        grad = widened(grad) if batch_norm is None else _batch_norm_backward(widened(grad), batch_norm)
        has_padding = batch_norm is not None and batch_norm.totals is not None
        grad_gated, grad_weight = self._depthwise_backward(grad, F.glu(widened(x)), conv, left, layout, has_padding)
        _write(conv_sums, [grad_weight, grad.new_zeros(grad.shape[1]) if has_padding else grad.sum(0)])
        grad_x = aten.glu_backward(grad_gated, widened(x), 1)
        sum_frames(grad_x, bias_sums)
        return grad_x.to(x.dtype)

    def _depthwise(self, x: Tensor, conv: Affine, left: int, layout: Layout, with_padding: bool) -> Tensor:
        weight, bias = widened(conv.weight), None if conv.bias is None else widened(conv.bias)
        padded = F.pad(layout.pad(x).mT, (left, weight.shape[2] - 1 - left))
        y = F.conv1d(padded, weight, bias, groups=len(weight)).mT.flatten(0, 1)
        return y[_places(layout, with_padding)]

    def _depthwise_backward(
        self, grad: Tensor, x: Tensor, conv: Affine, left: int, layout: Layout, with_padding: bool
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `x` and of the weight."""
        weight, (batch, time) = widened(conv.weight), (len(layout.lengths), layout.padded_length)
        padded = F.pad(layout.pad(x).mT, (left, weight.shape[2] - 1 - left))
        grad_y = grad.new_zeros(batch * time, len(weight)).index_put_((_places(layout, with_padding),), grad)
        geometry = ([1], [0], [1], False, [0], len(weight))
        grad_padded, grad_weight, _ = aten.convolution_backward(
            grad_y.view(batch, time, -1).mT, padded, weight, None, *geometry, [True, True, False]
        )
        return grad_padded[..., left : left + time].mT.flatten(0, 1)[layout.places], grad_weight

    def merge_moments(self, parts: Tensor, eps: float, running: RunningStatistics | None) -> Tensor:
        """The moments of all of `parts` together. It also updates the `running` statistics."""
        means, inverse_deviations, counts = split_moments(parts)
        count = counts.sum(0)
        shares = counts / count
        mean = (shares * means).sum(0)
        spreads = torch.where(counts > 0, inverse_deviations, 1).pow(-2)  # An empty rank sends zeros.
        spread = (shares * (spreads + (means - mean).square())).sum(0)  # the variance, plus eps
        if running is not None:
            unbiased = (spread - eps).clamp(min=0) * count / (count - 1).clamp(min=1)
            # Through `.data`, as torch's kernel does: a graph may have saved these for its backward pass.
            running.mean.data.lerp_(mean.detach().to(running.mean.dtype), running.momentum)
            running.variance.data.lerp_(unbiased.detach().to(running.variance.dtype), running.momentum)
            running.batches.add_(1)
        return torch.cat([mean, spread.rsqrt(), count])

    def norm_swish(self, conv_out: Tensor, frames: int, statistics: Tensor, norm: Norm) -> Tensor:
        """Batch norm by the moments `statistics`, then Swish, of the first `frames`."""
        return self.swish(_batch_norm(conv_out[:frames], statistics, norm)[1], Dropout()).to(conv_out.dtype)

    def norm_swish_backward(
        self, grad: Tensor, conv_out: Tensor, statistics: Tensor, norm: Norm, norm_sums: Affine
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradient of the norm's result; Swish's result again; and the totals that `SyncBatchNorm` reduces.

        Those are `[2 * channels]`: the sums of that gradient, and of its product with the centred input.
        """
        centred, normed = _batch_norm(conv_out[: len(grad)], statistics, norm)
        grad_normed, hidden = self.swish_backward(widened(grad), normed, Dropout(), None)
        sum_dy, sum_dy_xmu = grad_normed.sum(0), centred.mul_(grad_normed).sum(0)
        _write(norm_sums, [sum_dy_xmu * split_moments(statistics)[1], sum_dy])
        return grad_normed.to(grad.dtype), hidden.to(grad.dtype), torch.cat([sum_dy, sum_dy_xmu])

    def stem(self, x: Tensor, first: Affine, second: Affine, gaps: Gaps, padding: int) -> Tensor:
        """Two strided convolutions around a ReLU: `[time, mels]` to `[time / 4, bands, channels]`.

        Here and in `relu_conv`, the other backends take only depthwise convolutions with biases.
        """
        return self.relu_conv(strided_conv(x[..., None], first, padding), second, gaps, padding)

    def stem_backward(
        self, grad: Tensor, x: Tensor, first: Affine, second: Affine, gaps: Gaps, padding: int
    ) -> Sequence[Affine]:
        """The gradients of `first` and `second`."""
        return stem_backward_with_input(self, grad, x, first, second, gaps, padding, needs_x=False)[1:]

    def relu_conv(self, x: Tensor, conv: Affine, gaps: Gaps, padding: int) -> Tensor:
        """ReLU, zeros in the gaps, and a strided convolution. It may overwrite `x` with the convolution's input."""
        return strided_conv(_rectify(x, gaps), conv, padding)

    def relu_conv_backward(
        self, grad: Tensor, x: Tensor, conv: Affine, gaps: Gaps, padding: int
    ) -> tuple[Tensor, Affine]:
        """The gradients of `x` and of `conv`."""
        x = _rectify(x.data, gaps)  # In place, which is safe for a second backward pass: it is idempotent.
        grad_x, grad_conv = strided_conv_backward(grad, x, conv, padding, True)
        return aten.threshold_backward(grad_x, x, 0), grad_conv


REFERENCE = Kernels()


def stem_backward_with_input(
    kernels: Kernels, grad: Tensor, x: Tensor, first: Affine, second: Affine, gaps: Gaps, padding: int, needs_x: bool
) -> tuple[Tensor | None, Affine, Affine]:
    """The gradients of `x`, `first` and `second`. It computes the first convolution again."""
    image = x[..., None]
    grad, grad_second = kernels.relu_conv_backward(grad, strided_conv(image, first, padding), second, gaps, padding)
    grad_x, grad_first = strided_conv_backward(grad, image, first, padding, needs_x)
    return grad_x, grad_first, grad_second


def split_moments(moments: Tensor) -> tuple[Tensor, ...]:
    channels = moments.shape[-1] // 2
    return moments.split_with_sizes([channels, channels, 1], -1)


def sum_frames(x: Tensor, sums: Tensor | None) -> None:
    if sums is not None:
        sums.copy_(x.sum(0))


def _write(sums: tuple[Tensor | None, ...], gradients: list[Tensor]) -> None:
    for target, gradient in zip(sums, gradients, strict=True):
        if target is not None:
            target.copy_(gradient.flatten())


def _places(layout: Layout, with_padding: bool) -> Tensor:
    return torch.cat([layout.places, layout.padding_places]) if with_padding else layout.places


def _batch_norm(x: Tensor, statistics: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """`x` centred, and normalized."""
    mean, inverse_deviation, _ = split_moments(statistics)
    centred = x - mean
    return centred, torch.addcmul(norm.bias, centred, inverse_deviation * norm.weight)


def _batch_norm_backward(grad: Tensor, batch_norm: BatchNormGradient) -> Tensor:
    """The gradient of all of `conv_out`. Padded frames get one too, through the statistics."""
    mean, inverse_deviation, count = split_moments(batch_norm.statistics)
    if batch_norm.totals is not None:
        sum_dy, sum_dy_xmu = batch_norm.totals.view(2, -1) / -count
        own, grad = grad, torch.addcmul(sum_dy, batch_norm.conv_out - mean, sum_dy_xmu * inverse_deviation.square())
        grad[: len(own)] += own
    return grad.mul_(inverse_deviation * batch_norm.weight)


def _rectify(x: Tensor, gaps: Gaps) -> Tensor:
    return x.index_fill_(0, gaps.times, 0).relu_()


def _as_image(x: Tensor) -> Tensor:
    """`[time, bands, channels]` as torch's `[1, channels, time, bands]`, with the channels still last in memory."""
    return x[None].permute(0, 3, 1, 2)


def strided_conv(x: Tensor, conv: Affine, padding: int) -> Tensor:
    """A 3 x 3 convolution of stride 2 over `[time, bands, channels]`, where `time` is even."""
    (time, bands, channels), weight = x.shape, conv.weight.to(x.dtype)
    bias = None if conv.bias is None else conv.bias.to(x.dtype)
    y = F.conv2d(_as_image(x), weight, bias, 2, padding, groups=channels // weight.shape[1])
    # Causal padding is uneven. Padding evenly and cropping the result spares a copy of the larger input.
    return y[0].permute(1, 2, 0)[: time // 2, : (bands + padding) // 2].contiguous()


def strided_conv_backward(
    grad: Tensor, x: Tensor, conv: Affine, padding: int, needs_x: bool
) -> tuple[Tensor | None, Affine]:
    weight, groups = conv.weight.to(x.dtype), x.shape[2] // conv.weight.shape[1]
    if padding > 1:
        time, bands = ((size + 2 * padding - 3) // 2 + 1 for size in x.shape[:2])
        grad = F.pad(grad, (0, 0, 0, bands - grad.shape[1], 0, time - len(grad)))
    geometry = ([2, 2], [padding, padding], [1, 1], False, [0, 0], groups)
    grad_x, grad_weight, grad_bias = aten.convolution_backward(
        _as_image(grad), _as_image(x), weight, [len(weight)], *geometry, [needs_x, True, True]
    )
    return grad_x[0].permute(1, 2, 0) if needs_x else None, Affine(grad_weight.flatten(), grad_bias)


def _attention_tiles(
    qkv: Tensor, relative: Relative | None, layout: Layout, heads: int, dropout: Dropout
) -> Iterator["_AttentionTile"]:
    """The tiles in the order of the frames. An empty row has an empty tile, so that every weight gets its gradient."""
    for start, end in pairwise(layout.host_starts):
        for first in range(start, max(end, start + 1), _QUERIES_PER_TILE):
            queries = slice(first, min(first + _QUERIES_PER_TILE, end))
            keys = slice(max(first - layout.centre, start), min(queries.stop + layout.ahead, end))
            yield _AttentionTile(qkv, relative, layout, heads, dropout, start, queries, keys)


class _AttentionTile:
    """Some `queries` of the row that begins at `start`, with the `keys` that they can see.

    Its tensors are `[heads, frames, ...]`.
    """

    def __init__(
        self,
        qkv: Tensor,
        relative: Relative | None,
        layout: Layout,
        heads: int,
        dropout: Dropout,
        start: int,
        queries: slice,
        keys: slice,
    ) -> None:
        self.layout, self.heads, self.dropout, self.start = layout, heads, dropout, start
        self.frames, self.is_relative = (queries, keys, keys), relative is not None
        self.queries, self.keys, self.values = map(widened, self._parts(qkv))
        self.scale = self.keys.shape[2] ** -0.5
        self.query_times = torch.arange(queries.start - start, queries.stop - start, device=qkv.device)[:, None]
        self.key_times = torch.arange(keys.start - start, keys.stop - start, device=qkv.device)
        if relative is not None:
            self.position_queries = self.queries + relative.position_bias[:, None]
            self.queries = self.queries + relative.content_bias[:, None]
            self.positions = self._by_head(widened(relative.positions))

    def context(self) -> Tensor:
        return ((self._weights() * self._dropout_factors()) @ self.values).transpose(0, 1).flatten(1)

    def add_gradients(self, grad_context: Tensor, grad_qkv: Tensor, grad_relative: Sequence[Tensor]) -> None:
        grad = self._by_head(widened(grad_context[self.frames[0]]))
        weights, factors = self._weights(), self._dropout_factors()
        grad_weights = grad @ self.values.mT * factors
        grad_scores = weights * (grad_weights - (weights * grad_weights).sum(2, keepdim=True)) * self.scale
        grad_queries, grad_keys, grad_values = self._parts(grad_qkv)
        through_keys = grad_scores @ self.keys
        grad_queries += through_keys
        grad_keys += grad_scores.mT @ self.queries
        grad_values += (weights * factors).mT @ grad
        if self.is_relative:
            by_offset = grad.new_zeros(*grad.shape[:2], self.layout.offsets).scatter_add_(
                2, self._offsets(), grad_scores
            )
            through_positions = by_offset @ self.positions
            grad_positions, grad_content_bias, grad_position_bias = grad_relative
            grad_queries += through_positions
            self._by_head(grad_positions).add_(by_offset.mT @ self.position_queries)
            grad_content_bias += through_keys.sum(1)
            grad_position_bias += through_positions.sum(1)

    def _parts(self, qkv: Tensor) -> list[Tensor]:
        return [self._by_head(qkv[frames].chunk(3, 1)[part]) for part, frames in enumerate(self.frames)]

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.heads, -1)).transpose(0, 1)

    def _weights(self) -> Tensor:
        scores = self.queries @ self.keys.mT
        if self.is_relative:
            scores = scores + (self.position_queries @ self.positions.mT).gather(2, self._offsets())
        left, right, chunk = self.layout.window
        from_chunk = self.key_times - self.query_times // chunk * chunk
        is_masked = (from_chunk < -left) | (from_chunk >= chunk + right)
        return (scores * self.scale).masked_fill(is_masked, -1e30).softmax(2).masked_fill(is_masked, 0)

    def _offsets(self) -> Tensor:
        offsets = (self.layout.centre + self.key_times - self.query_times).clamp(0, self.layout.offsets - 1)
        return offsets.expand(self.heads, -1, -1)

    def _dropout_factors(self) -> Tensor | float:
        if self.dropout.seeds is None:
            return 1.0
        heads = torch.arange(self.heads, device=self.keys.device)[:, None]
        lines = (self.start + self.query_times.T) * self.heads + heads
        return self.dropout.keep_mask(lines, self.key_times).to(self.keys.dtype) * self.dropout.scale
