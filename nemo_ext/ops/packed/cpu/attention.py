"""Attention in numba, straight on the packed frames. A task is one head of every few rows.

It takes a block of queries at a time, so that the scores never leave the cache. Of the scores by relative position, a
block needs only a window as wide as the row plus the block: half of what stock computes.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_ext.ops.numba_tools import (
    fetch_and_increment,
    inlined,
    run_on_threads,
    subroutine,
    team_kernel,
    thread_count,
)
from nemo_ext.ops.packed.cpu.elementwise import dropout_keys
from nemo_ext.ops.packed.cpu.tiles import TILE_COLUMNS, matmul, padded, read, read_transposed, write
from nemo_ext.ops.packed.layout import Layout, starts_of
from nemo_ext.ops.packed.operands import AttentionSums, Dropout, Relative
from nemo_ext.ops.packed.reference import sum_frames
from nemo_ext.ops.simd import (
    LANES,
    aligned,
    at,
    clamp_min,
    clear,
    dropout_factors,
    exp,
    load,
    reduce_sum,
    splat,
    store,
    where_below,
)

_BLOCK = 16
_NEGLIGIBLE = -60.0  # Smaller weights would make subnormal products, which are slow.

_MARGIN = 2 * _BLOCK + 2 * TILE_COLUMNS  # What a window and its rounding can add to a row, or to the offsets.
_SCORES_PER_THREAD = 20_000


class _Head(NamedTuple):
    """One head of one row. Matrices are a pointer and a pitch.

    Attributes:
        size: the head's width. A frame's key is `width` after its query, and its value as far again.
        biases: for positions, for content, and zeros; each `padded(size)` long.
        positions: `[offsets, padded(size)]`, pointing at offset 0; `transposed` is the same as `[size, offsets]`.
        window: a `Window`'s fields.
        weights: the softmax, `[frames, band]`, if `keeps_weights`. A line begins at its block's first key.
        keys: each query's dropout key, and their pitch.
    """

    frames: int
    size: int
    width: int
    qkv: Any
    biases: Any
    is_relative: bool
    positions: Any
    transposed: tuple[Any, int]
    window: tuple[int, int, int]
    weights: Any
    band: int
    keeps_weights: bool
    keys: tuple[Any, int]
    threshold: float
    keep_scale: float


class _Scratch(NamedTuple):
    """Four tiles that hold a whole row, five that hold a block of queries, and three for a block's scores."""

    rows: tuple[Any, Any, Any, Any]
    blocks: tuple[Any, Any, Any, Any, Any]
    scores: tuple[Any, Any, Any]
    pitch: int


@inlined
def _dropout_factors(head: _Head, query: int, key: int) -> Any:
    if not head.threshold:
        return splat(head.keep_scale)
    return dropout_factors(head.keys[0][query * head.keys[1]], key, head.threshold, head.keep_scale)


@inlined
def _read_queries(head: _Head, start: int, count: int, for_positions: Any, for_content: Any) -> None:
    queries = at(head.qkv, start * 3 * head.width), 3 * head.width
    read(for_positions, queries, count, head.size, head.biases)
    read(for_content, queries, count, head.size, at(head.biases, padded(head.size)))


@inlined
def _visible_keys(head: _Head, first_query: int, last_query: int) -> tuple[int, int]:
    """The half-open range of keys that any query from `first_query` to `last_query` sees."""
    left, right, chunk = head.window
    return max(first_query // chunk * chunk - left, 0), min(last_query // chunk * chunk + chunk + right, head.frames)


@inlined
def _block_keys(head: _Head, start: int, count: int) -> tuple[int, int]:
    """The first key that a block of queries works on, which begins a tile, and how many it takes."""
    first, end = _visible_keys(head, start, start + count - 1)
    first = min(first, start) // TILE_COLUMNS * TILE_COLUMNS
    return first, max(end, start + 1) - first


@subroutine
def _softmax(head: _Head, query: int, first: int, keys: int, line: Any, by_key: Any) -> None:
    """Turn a line of content scores, for `keys` keys from `first` on, into the weights that dropout leaves."""
    columns, scale = padded(keys), head.size**-0.5
    for key in range(0, columns, LANES):
        store(line, key, (load(line, key) + load(by_key, key) if head.is_relative else load(line, key)) * scale)
    first_visible, end_visible = _visible_keys(head, query, query)
    for key in range(min(first_visible - first, columns)):
        line[key] = -np.inf
    for key in range(max(end_visible - first, 0), columns):
        line[key] = -np.inf
    highest = splat(-1e30)  # finite, for a query that sees no key
    for key in range(0, columns, LANES):
        highest = clamp_min(highest, load(line, key))
    store(line, columns, highest)
    peak, sums, floor = line[columns], splat(0.0), splat(_NEGLIGIBLE)
    for lane in range(1, LANES):
        peak = max(peak, line[columns + lane])
    for key in range(0, columns, LANES):
        score = load(line, key) - peak
        weight = where_below(score, floor, splat(0.0), exp(clamp_min(score, floor)))
        store(line, key, weight)
        sums = sums + weight
    inverse = 1 / max(reduce_sum(sums), 1e-30)
    for key in range(0, columns, LANES):
        weight = load(line, key) * inverse
        if head.keeps_weights:
            store(head.weights, query * head.band + key, weight)
        store(line, key, weight * _dropout_factors(head, query, first + key))


@subroutine
def _attend(head: _Head, scratch: _Scratch, context: Any) -> None:
    frames, size, width, pitch, wide = head.frames, head.size, head.width, scratch.pitch, padded(head.size)
    (keys, values, _, _), (for_positions, for_content, result, _, _) = scratch.rows, scratch.blocks
    scores, by_offset, _ = scratch.scores
    read_transposed((keys, pitch), (at(head.qkv, width), 3 * width), frames, size)
    read(values, (at(head.qkv, 2 * width), 3 * width), frames, size, at(head.biases, 2 * wide))
    for start in range(0, frames, _BLOCK):
        count = min(_BLOCK, frames - start)
        first, num_keys = _block_keys(head, start, count)
        _read_queries(head, start, count, for_positions, for_content)
        matmul((scores, pitch), (for_content, wide, 1), (at(keys, first), pitch), (count, size, num_keys), False)
        if head.is_relative:
            window = at(head.transposed[0], first + 1 - start - count), head.transposed[1]
            matmul((by_offset, pitch), (for_positions, wide, 1), window, (count, size, num_keys + count - 1), False)
        for row in range(count):
            by_key = at(by_offset, row * pitch + count - 1 - row)
            _softmax(head, start + row, first, num_keys, at(scores, row * pitch), by_key)
        matmul((result, wide), (scores, pitch, 1), (at(values, first * wide), wide), (count, num_keys, size), False)
        write((at(context, start * width), width), result, count, size)


@subroutine
def _softmax_backward(head: _Head, query: int, first: int, keys: int, line: Any, dropped: Any, by_key: Any) -> None:
    """Turn the gradient of a line of dropped weights into that of its scores, and rebuild those weights."""
    columns, sums = padded(keys), splat(0.0)
    weights = at(head.weights, query * head.band)
    for key in range(0, columns, LANES):
        weight = load(weights, key) * _dropout_factors(head, query, first + key)
        product = weight * load(line, key)
        store(dropped, key, weight)
        store(line, key, product)
        sums = sums + product
    mean, scale = reduce_sum(sums), head.size**-0.5
    for key in range(0, columns, LANES):
        gradient = (load(line, key) - load(weights, key) * mean) * scale
        store(line, key, gradient)
        store(by_key, key, gradient)


@inlined
def _add_lines(sums: Any, block: Any, count: int, wide: int) -> None:
    for row in range(count):
        for column in range(0, wide, LANES):
            store(sums, column, load(sums, column) + load(block, row * wide + column))


@subroutine
def _attend_backward(
    head: _Head, scratch: _Scratch, grad_context: Any, grad_qkv: Any, grad_positions: Any, grad_biases: Any
) -> None:
    """Write the row's `grad_qkv`, and add to `grad_positions` and `grad_biases`."""
    frames, size, width, pitch, wide = head.frames, head.size, head.width, scratch.pitch, padded(head.size)
    keys, values, grad_keys, grad_values = scratch.rows
    for_positions, for_content, grad_block, grad_queries, grad_position_queries = scratch.blocks
    (grad_scores, by_offset, dropped), zeros = scratch.scores, at(head.biases, 2 * wide)
    read(keys, (at(head.qkv, width), 3 * width), frames, size, zeros)
    read_transposed((values, pitch), (at(head.qkv, 2 * width), 3 * width), frames, size)
    clear(grad_keys, padded(frames) * wide)
    clear(grad_values, padded(frames) * wide)
    for start in range(0, frames, _BLOCK):
        count = min(_BLOCK, frames - start)
        first, num_keys = _block_keys(head, start, count)
        _read_queries(head, start, count, for_positions, for_content)
        read(grad_block, (at(grad_context, start * width), width), count, size, zeros)
        matmul((grad_scores, pitch), (grad_block, wide, 1), (at(values, first), pitch), (count, size, num_keys), False)
        for row in range(count):
            line = row * pitch
            clear(at(by_offset, line), padded(num_keys + 2 * _BLOCK))
            by_key = at(by_offset, line + count - 1 - row)
            _softmax_backward(head, start + row, first, num_keys, at(grad_scores, line), at(dropped, line), by_key)
        cell, by_query = first * wide, (num_keys, count, size)
        matmul((at(grad_values, cell), wide), (dropped, 1, pitch), (grad_block, wide), by_query, True)
        matmul((at(grad_keys, cell), wide), (grad_scores, 1, pitch), (for_content, wide), by_query, True)
        matmul((grad_queries, wide), (grad_scores, pitch, 1), (at(keys, cell), wide), (count, num_keys, size), False)
        if head.is_relative:
            cell, offsets = (first + 1 - start - count) * wide, num_keys + count - 1
            window, grad_window = (at(head.positions, cell), wide), (at(grad_positions, cell), wide)
            matmul(grad_window, (by_offset, 1, pitch), (for_positions, wide), (offsets, count, size), True)
            matmul((grad_position_queries, wide), (by_offset, pitch, 1), window, (count, offsets, size), False)
            _add_lines(grad_biases, grad_position_queries, count, wide)
            _add_lines(at(grad_biases, wide), grad_queries, count, wide)
            _add_lines(grad_queries, grad_position_queries, 1, count * wide)
        write((at(grad_qkv, start * 3 * width), 3 * width), grad_queries, count, size)
    write((at(grad_qkv, width), 3 * width), grad_keys, frames, size)
    write((at(grad_qkv, 2 * width), 3 * width), grad_values, frames, size)


class _Gradients(NamedTuple):
    """`positions` and `biases` have a copy for each share of the rows, so that no two tasks add to one cell."""

    qkv: Tensor
    positions: Tensor
    biases: Tensor


@team_kernel
def _attention(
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
    scores, blocks, tile = at(free, 4 * wide * pitch), at(free, (4 * wide + 3 * _BLOCK) * pitch), _BLOCK * wide
    scratch = _Scratch(
        (free, at(free, wide * pitch), at(free, 2 * wide * pitch), at(free, 3 * wide * pitch)),
        (blocks, at(blocks, tile), at(blocks, 2 * tile), at(blocks, 3 * tile), at(blocks, 4 * tile)),
        (scores, at(scores, _BLOCK * pitch), at(scores, 2 * _BLOCK * pitch)),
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
            head = _Head(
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
                _attend_backward(head, scratch, own_context, at(grad_qkv, first_query), sums[0], sums[1])
            else:
                _attend(head, scratch, own_context)


def _rounded(columns: Any) -> Any:
    return columns + -columns % TILE_COLUMNS


def _bands(layout: Layout) -> np.ndarray:
    """For each row, the most keys that a block of queries works on."""
    return _rounded(np.minimum(layout.lengths, layout.centre + layout.ahead + _BLOCK + TILE_COLUMNS))


def _weight_counts(layout: Layout, heads: int) -> np.ndarray:
    return heads * layout.lengths * _bands(layout)


def attention_bytes(layout: Layout, heads: int) -> int:
    return int(_weight_counts(layout, heads).sum()) * torch.float32.itemsize


def _margins(layout: Layout) -> tuple[int, int]:
    """The zeros before and after the positions that put offset 0 in their middle. Masked keys read them too."""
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
    scratches = qkv.new_zeros(threads, 4 * wide + 3 * _BLOCK + 5 * _BLOCK * wide // pitch + 2, pitch)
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
    """It saves the softmax for backward, because on a CPU arithmetic costs more than memory."""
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
