"""Attention in numba, straight on the packed frames. A task is one head of every few rows."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_ext.ops.cpu_tools.simd import aligned, at, fetch_and_increment, kernel, step
from nemo_ext.ops.cpu_tools.threads import as_team, run_on_threads, thread_count
from nemo_ext.ops.packed.cpu.attention_steps import BLOCK, Head, Scratch, attend_backward, attend_forward
from nemo_ext.ops.packed.cpu.cellwise import dropout_keys
from nemo_ext.ops.packed.cpu.tiles import TILE_COLUMNS
from nemo_ext.ops.packed.layout import Layout, starts_of
from nemo_ext.ops.packed.operands import AttentionSums, Dropout, Relative
from nemo_ext.ops.packed.reference import sum_frames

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
    weights: np.ndarray,
    context: np.ndarray,
    grad_qkv: np.ndarray,
    grad_positions: np.ndarray,
    grad_biases: np.ndarray,
    scratches: np.ndarray,
    rows: np.ndarray,
    window: tuple[int, int, int],
    keys: np.ndarray,
    dropout: tuple[float, float],
    counters: np.ndarray,
) -> None:
    """`rows` holds each row's first frame, length, first weight and band. In backward, `context` is its gradient."""
    (heads, size, offsets), width, shares, wide = transposed.shape, context.shape[1], len(grad_biases), biases.shape[2]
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
            start, frames, band = rows[row, 0], rows[row, 1], rows[row, 3]
            first_cell, first_query = rows[row, 2] + index * frames * band, start * 3 * width + index * size
            head = Head(
                frames,
                size,
                width,
                at(qkv, first_query),
                at(biases, index * 3 * wide),
                is_relative,
                at(positions, (index * offsets + centre) * wide),
                (at(transposed, index * size * offsets + centre), offsets),
                window,
                at(weights, first_cell),
                band,
                len(weights) > 0,
                (at(keys, start * heads + index), heads),
                dropout[0],
                dropout[1],
            )
            own_context = at(context, start * width + index * size)
            if is_backward:
                sums = at(grad_positions, (task * offsets + centre) * wide), at(grad_biases, task * 2 * wide)
                attend_backward(head, scratch, own_context, at(grad_qkv, first_query), sums[0], sums[1])
            else:
                attend_forward(head, scratch, own_context)


_team = as_team(_take_heads)


@kernel
def _attention(openmp: int, threads: int, args: tuple[Any, ...]) -> None:
    _team(openmp, threads, args)


def _rounded(columns: Any) -> Any:
    return columns + -columns % TILE_COLUMNS


def _bands(layout: Layout) -> np.ndarray:
    """For each row, the most keys that a block of queries works on."""
    return _rounded(np.minimum(layout.lengths, layout.centre + layout.ahead + BLOCK + TILE_COLUMNS))


def _weight_counts(layout: Layout, heads: int) -> np.ndarray:
    return heads * layout.lengths * _bands(layout)


def attention_bytes(layout: Layout, heads: int) -> int:
    return int(_weight_counts(layout, heads).sum()) * torch.float32.itemsize


def _margins(layout: Layout) -> tuple[int, int]:
    """The zeros before and after the positions that put offset 0 in their middle. Hidden keys read them too."""
    reach = max(layout.centre, layout.ahead) + _MARGIN
    return reach - layout.centre, reach + 1 - (layout.offsets - layout.centre)


def _run(
    qkv: Tensor,
    relative: Relative | None,
    layout: Layout,
    heads: int,
    dropout: Dropout,
    weights: Tensor,
    context: Tensor,
    *,
    is_backward: bool,
) -> _Gradients:
    size, counts = context.shape[1] // heads, _weight_counts(layout, heads)
    wide, threads = _rounded(size), thread_count(int(counts.sum()), per_thread=_SCORES_PER_THREAD)
    positions, biases = qkv.new_zeros(heads, 0, wide), qkv.new_zeros(heads, 3, wide)
    if relative is not None:
        by_head = relative.positions.unflatten(1, (heads, size)).transpose(0, 1)
        positions = F.pad(by_head, (0, wide - size, *_margins(layout)))
        biases[:, 0, :size], biases[:, 1, :size] = relative.position_bias, relative.content_bias
    # Each pass reads the positions one way only.
    transposed = qkv.new_empty(heads, size, positions.shape[1]) if is_backward else positions[..., :size].mT
    shares = -(-threads // heads)
    gradients = _Gradients(
        torch.empty_like(qkv if is_backward else qkv[:0]),
        qkv.new_zeros(shares * is_backward, *positions.shape),
        qkv.new_zeros(shares, heads, 2, wide),
    )
    # An odd number of cache lines, so that a column's cells do not evict each other.
    pitch = (_rounded(layout.longest) + _MARGIN) | TILE_COLUMNS
    scratches = qkv.new_zeros(threads, 4 * wide + 3 * BLOCK + 5 * BLOCK * wide // pitch + 2, pitch)
    tensors = (qkv, positions, transposed, biases, weights, context, *gradients, scratches)
    arrays = [tensor.detach().contiguous().numpy() for tensor in tensors]
    rows = np.stack([starts_of(layout.lengths), layout.lengths, starts_of(counts), _bands(layout)], 1)
    masks = dropout_keys(dropout, len(qkv) * heads), (float(dropout.threshold), dropout.scale)
    run_on_threads(
        _attention, (is_backward, *arrays, rows, tuple(layout.window), *masks, np.zeros(2, np.int64)), threads
    )
    return gradients


def attention(
    qkv: Tensor, relative: Relative | None, layout: Layout, heads: int, dropout: Dropout, for_backward: bool
) -> tuple[Tensor, Tensor | None]:
    """It keeps the softmax: on a CPU, arithmetic costs more than memory."""
    weights = qkv.new_empty(int(_weight_counts(layout, heads).sum()) if for_backward else 0)
    context = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
    _run(qkv, relative, layout, heads, dropout, weights, context, is_backward=False)
    return context, weights


def attention_backward(
    grad: Tensor,
    qkv: Tensor,
    kept: Tensor | None,
    relative: Relative | None,
    layout: Layout,
    heads: int,
    dropout: Dropout,
    sums: AttentionSums,
) -> tuple[Tensor, Tensor | None]:
    assert kept is not None
    gradients = _run(qkv, relative, layout, heads, dropout, kept, grad, is_backward=True)
    sum_frames(gradients.qkv, sums.qkv_bias)
    if relative is None:
        return gradients.qkv, None
    size = grad.shape[1] // heads
    sum_frames(gradients.biases[:, :, 0, :size].flatten(1), sums.position_bias)
    sum_frames(gradients.biases[:, :, 1, :size].flatten(1), sums.content_bias)
    by_head = gradients.positions.narrow(2, _margins(layout)[0], layout.offsets)[..., :size]
    return gradients.qkv, by_head.transpose(1, 2).sum(0).flatten(1)
