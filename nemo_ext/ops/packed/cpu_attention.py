"""Attention in numba, straight on the packed frames. A task is one head of every few rows."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from nemo_ext.ops.cpu_tools.simd import aligned, at, fetch_and_increment, kernel, step
from nemo_ext.ops.cpu_tools.threads import as_team, run_on_threads, thread_count
from nemo_ext.ops.operator import needs_gradient
from nemo_ext.ops.packed.cpu_attention_steps import BLOCK, Head, Scratch, attend_backward, attend_forward
from nemo_ext.ops.packed.cpu_cellwise import draw
from nemo_ext.ops.packed.cpu_tiles import TILE_COLUMNS, padded
from nemo_ext.ops.packed.groups import Rows
from nemo_ext.ops.packed.kernels import Relative, kept_scale
from nemo_ext.ops.packed.layout import starts_of

_MARGIN = 2 * BLOCK + 2 * TILE_COLUMNS  # What a window and its rounding can add to a row, or to the offsets.
_SCORES_PER_THREAD = 20_000


class _Gradients(NamedTuple):
    """`positions` and `biases` have a first axis of shares, so that no two tasks add to one cell."""

    qkv: Tensor
    positions: Tensor
    biases: Tensor


@step
def _take_heads(
    is_backward: bool,
    qkv: np.ndarray,
    positions: np.ndarray,
    transposed: np.ndarray,
    biases: np.ndarray,
    mask: np.ndarray,
    weights: np.ndarray,
    context: np.ndarray,
    of_qkv: np.ndarray,
    of_positions: np.ndarray,
    of_biases: np.ndarray,
    scratches: np.ndarray,
    rows: np.ndarray,
    dropout: tuple[int, float, float],
    counters: np.ndarray,
) -> None:
    """`rows` holds each row's first frame, length and first weight. In backward, `context` is its gradient."""
    (heads, size, offsets), width, shares, wide = transposed.shape, context.shape[1], len(of_biases), biases.shape[2]
    pitch, is_relative, centre = scratches.shape[2], offsets > 0, offsets // 2
    free = aligned(at(scratches, fetch_and_increment(at(counters, 1)) * scratches.shape[1] * pitch))
    scores, blocks, tile = at(free, 4 * wide * pitch), at(free, (4 * wide + 3 * BLOCK) * pitch), BLOCK * wide
    scratch = Scratch(
        (free, at(free, wide * pitch), at(free, 2 * wide * pitch), at(free, 3 * wide * pitch)),
        (blocks, at(blocks, tile), at(blocks, 2 * tile), at(blocks, 3 * tile), at(blocks, 4 * tile)),
        (scores, at(scores, BLOCK * pitch), at(scores, 2 * BLOCK * pitch)),
        pitch,
    )
    while True:
        task = fetch_and_increment(at(counters, 0))
        if task >= shares * heads:
            return
        index = task % heads
        for row in range(task // heads, len(rows), shares):
            start, frames = rows[row, 0], rows[row, 1]
            first_cell, first_query = rows[row, 2] + index * frames * padded(frames), start * 3 * width + index * size
            head = Head(
                frames,
                size,
                width,
                at(qkv, first_query),
                at(biases, index * 3 * wide),
                is_relative,
                at(positions, (index * offsets + centre) * wide),
                (at(transposed, index * size * offsets + centre), offsets),
                (at(mask, 0), len(mask)),
                at(weights, first_cell),
                len(weights) > 0,
                first_cell,
                dropout[0],
                dropout[1],
                dropout[2],
            )
            own_context = at(context, start * width + index * size)
            if is_backward:
                sums = at(of_positions, (task * offsets + centre) * wide), at(of_biases, task * 2 * wide)
                attend_backward(head, scratch, own_context, at(of_qkv, first_query), sums[0], sums[1])
            else:
                attend_forward(head, scratch, own_context)


_team = as_team(_take_heads)


@kernel
def _attention(openmp: int, threads: int, args: tuple[Any, ...]) -> None:
    _team(openmp, threads, args)


def _rounded(columns: Any) -> Any:
    return columns + -columns % TILE_COLUMNS


def _weight_counts(rows: Rows) -> np.ndarray:
    return rows.heads * rows.lengths * _rounded(rows.lengths)


def _run(
    qkv: Tensor,
    relative: Relative | None,
    rows: Rows,
    weights: Tensor,
    context: Tensor,
    dropout: tuple[int, float, float],
    *,
    is_backward: bool,
) -> _Gradients:
    heads, size, counts = rows.heads, context.shape[1] // rows.heads, _weight_counts(rows)
    wide, threads = _rounded(size), thread_count(int(counts.sum()), per_thread=_SCORES_PER_THREAD)
    positions, biases = qkv.new_zeros(heads, 0, wide), qkv.new_zeros(heads, 3, wide)
    if relative is not None:
        by_head = relative.positions.unflatten(1, (heads, size)).transpose(0, 1)
        positions = F.pad(by_head, (0, wide - size, _MARGIN, _MARGIN))
        biases[:, :2, :size] = relative.biases.transpose(0, 1)
    # Each pass reads the positions one way only.
    transposed = qkv.new_empty(heads, size, positions.shape[1]) if is_backward else positions[..., :size].mT
    shares = -(-threads // heads)
    gradients = _Gradients(
        torch.empty_like(qkv if is_backward else qkv[:0]),
        qkv.new_zeros(shares * is_backward, *positions.shape),
        qkv.new_zeros(shares, heads, 2, wide),
    )
    # An odd number of cache lines, so that a column's cells do not evict each other.
    pitch = (_rounded(int(rows.lengths.max())) + _MARGIN) | TILE_COLUMNS
    scratches = qkv.new_zeros(threads, 4 * wide + 3 * BLOCK + 5 * BLOCK * wide // pitch + 2, pitch)
    mask = qkv.new_empty(0, 0) if rows.context_mask is None else rows.context_mask
    tensors = (qkv, positions, transposed, biases, mask, weights, context, *gradients, scratches)
    table = np.stack([starts_of(rows.lengths), rows.lengths, starts_of(counts)], 1)
    arrays = [tensor.detach().contiguous().numpy() for tensor in tensors]
    run_on_threads(_attention, (is_backward, *arrays, table, dropout, np.zeros(2, np.int64)), threads)
    return gradients


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, positions: Tensor | None, biases: Tensor, rows: Rows, rate: float, keeps_weights: bool
    ) -> Tensor:
        weights = qkv.new_empty(int(_weight_counts(rows).sum()) if keeps_weights else 0)
        context = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
        ctx.rows, ctx.dropout = rows, (int(draw(qkv, rate)) if rate else 0, float(rate), kept_scale(rate))
        relative = None if positions is None else Relative(positions, biases)
        _run(qkv, relative, rows, weights, context, ctx.dropout, is_backward=False)
        ctx.save_for_backward(qkv, positions, biases, weights)
        return context

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        qkv, positions, biases, weights = ctx.saved_tensors
        relative = None if positions is None else Relative(positions, biases)
        gradients = _run(qkv, relative, ctx.rows, weights, gradient, ctx.dropout, is_backward=True)
        if relative is None:
            return gradients.qkv, None, None, None, None, None
        size = biases.shape[2]
        of_positions = gradients.positions[:, :, _MARGIN:-_MARGIN, :size].transpose(1, 2).sum(0).flatten(1)
        return gradients.qkv, of_positions, gradients.biases[..., :size].sum(0).transpose(0, 1), None, None, None


def attend(qkv: Tensor, relative: Relative | None, rows: Rows, dropout: float) -> Tensor:
    positions, biases = relative or (None, None)
    return _Attend.apply(qkv, positions, biases, rows, dropout, needs_gradient(qkv, positions, biases))
