"""Attention for one head of one row, a block of queries at a time, so that its scores never leave the cache.

Of the scores by offset, a block needs only a window as wide as the row plus the block: half of what stock computes.
"""

from typing import Any, NamedTuple

import numpy as np

from nemo_ext.ops.cpu_tools.dropout import dropout_factors
from nemo_ext.ops.cpu_tools.simd import LANES, at, at_least, inlined, load, splat, step, store, total, where_below
from nemo_ext.ops.cpu_tools.vector_math import exp
from nemo_ext.ops.packed.cpu.tiles import TILE_COLUMNS, clear, multiply, padded, read, read_transposed, write

BLOCK = 16
_NEGLIGIBLE = -60.0  # Smaller weights would make subnormal products, which are slow.


class Head(NamedTuple):
    """One head of one row. Matrices are a pointer and a pitch.

    Attributes:
        size: the head's width. A frame's key is `width` after its query, and its value as far again.
        biases: for positions, for content, and zeros; each `padded(size)` long.
        positions: `[offsets, padded(size)]`, pointing at offset 0; `transposed` is the same as `[size, offsets]`.
        window: a `Window`'s fields.
        weights: the softmax, `[frames, band]`, if `keeps_weights`. A line begins at its block's first key.
        keys: dropout's, for each query, and their pitch.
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
    kept_scale: float


class Scratch(NamedTuple):
    """Four tiles for a whole row's keys or values, five for a block's, and three for a block's scores, of `pitch`."""

    rows: tuple[Any, Any, Any, Any]
    blocks: tuple[Any, Any, Any, Any, Any]
    scores: tuple[Any, Any, Any]
    pitch: int


@inlined
def _kept(head: Head, query: int, key: int) -> Any:
    if not head.threshold:
        return splat(head.kept_scale)
    return dropout_factors(head.keys[0][query * head.keys[1]], key, head.threshold, head.kept_scale)


@inlined
def _read_queries(head: Head, start: int, count: int, for_positions: Any, for_content: Any) -> None:
    queries = at(head.qkv, start * 3 * head.width), 3 * head.width
    read(for_positions, queries, count, head.size, head.biases)
    read(for_content, queries, count, head.size, at(head.biases, padded(head.size)))


@inlined
def _visible_keys(head: Head, first_query: int, last_query: int) -> tuple[int, int]:
    """From the first key that the one sees, to the first that the other no longer does."""
    left, right, chunk = head.window
    return max(first_query // chunk * chunk - left, 0), min(last_query // chunk * chunk + chunk + right, head.frames)


@inlined
def _block_keys(head: Head, start: int, count: int) -> tuple[int, int]:
    """The first key that a block of queries works on, which begins a tile, and how many it takes."""
    first, end = _visible_keys(head, start, start + count - 1)
    first = min(first, start) // TILE_COLUMNS * TILE_COLUMNS
    return first, max(end, start + 1) - first


@step
def _softmax(head: Head, query: int, first: int, keys: int, line: Any, by_key: Any) -> None:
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
        highest = at_least(highest, load(line, key))
    store(line, columns, highest)
    peak, sums, floor = line[columns], splat(0.0), splat(_NEGLIGIBLE)
    for lane in range(1, LANES):
        peak = max(peak, line[columns + lane])
    for key in range(0, columns, LANES):
        score = load(line, key) - peak
        weight = where_below(score, floor, splat(0.0), exp(at_least(score, floor)))
        store(line, key, weight)
        sums = sums + weight
    inverse = 1 / max(total(sums), 1e-30)
    for key in range(0, columns, LANES):
        weight = load(line, key) * inverse
        if head.keeps_weights:
            store(head.weights, query * head.band + key, weight)
        store(line, key, weight * _kept(head, query, first + key))


@step
def attend_forward(head: Head, scratch: Scratch, context: Any) -> None:
    frames, size, width, pitch, wide = head.frames, head.size, head.width, scratch.pitch, padded(head.size)
    (keys, values, _, _), (for_positions, for_content, result, _, _) = scratch.rows, scratch.blocks
    scores, by_offset, _ = scratch.scores
    read_transposed((keys, pitch), (at(head.qkv, width), 3 * width), frames, size)
    read(values, (at(head.qkv, 2 * width), 3 * width), frames, size, at(head.biases, 2 * wide))
    for start in range(0, frames, BLOCK):
        count = min(BLOCK, frames - start)
        first, seen = _block_keys(head, start, count)
        _read_queries(head, start, count, for_positions, for_content)
        multiply((scores, pitch), (for_content, wide, 1), (at(keys, first), pitch), (count, size, seen), False)
        if head.is_relative:
            window = at(head.transposed[0], first + 1 - start - count), head.transposed[1]
            multiply((by_offset, pitch), (for_positions, wide, 1), window, (count, size, seen + count - 1), False)
        for row in range(count):
            by_key = at(by_offset, row * pitch + count - 1 - row)
            _softmax(head, start + row, first, seen, at(scores, row * pitch), by_key)
        multiply((result, wide), (scores, pitch, 1), (at(values, first * wide), wide), (count, seen, size), False)
        write((at(context, start * width), width), result, count, size)


@step
def _softmax_backward(head: Head, query: int, first: int, keys: int, line: Any, dropped: Any, by_key: Any) -> None:
    """Turn the gradient of a line of dropped weights into that of its scores, and rebuild those weights."""
    columns, sums = padded(keys), splat(0.0)
    weights = at(head.weights, query * head.band)
    for key in range(0, columns, LANES):
        weight = load(weights, key) * _kept(head, query, first + key)
        product = weight * load(line, key)
        store(dropped, key, weight)
        store(line, key, product)
        sums = sums + product
    mean, scale = total(sums), head.size**-0.5
    for key in range(0, columns, LANES):
        gradient = (load(line, key) - load(weights, key) * mean) * scale
        store(line, key, gradient)
        store(by_key, key, gradient)


@inlined
def _add_lines(sums: Any, block: Any, count: int, wide: int) -> None:
    for row in range(count):
        for column in range(0, wide, LANES):
            store(sums, column, load(sums, column) + load(block, row * wide + column))


@step
def attend_backward(
    head: Head, scratch: Scratch, grad_context: Any, grad_qkv: Any, grad_positions: Any, grad_biases: Any
) -> None:
    """Write the row's `grad_qkv`, and add to `grad_positions` and `grad_biases`."""
    frames, size, width, pitch, wide = head.frames, head.size, head.width, scratch.pitch, padded(head.size)
    keys, values, grad_keys, grad_values = scratch.rows
    for_positions, for_content, upstream, grad_queries, grad_position_queries = scratch.blocks
    (grad_scores, by_offset, dropped), zeros = scratch.scores, at(head.biases, 2 * wide)
    read(keys, (at(head.qkv, width), 3 * width), frames, size, zeros)
    read_transposed((values, pitch), (at(head.qkv, 2 * width), 3 * width), frames, size)
    clear(grad_keys, padded(frames) * wide)
    clear(grad_values, padded(frames) * wide)
    for start in range(0, frames, BLOCK):
        count = min(BLOCK, frames - start)
        first, seen = _block_keys(head, start, count)
        _read_queries(head, start, count, for_positions, for_content)
        read(upstream, (at(grad_context, start * width), width), count, size, zeros)
        multiply((grad_scores, pitch), (upstream, wide, 1), (at(values, first), pitch), (count, size, seen), False)
        for row in range(count):
            line = row * pitch
            clear(at(by_offset, line), padded(seen + 2 * BLOCK))
            by_key = at(by_offset, line + count - 1 - row)
            _softmax_backward(head, start + row, first, seen, at(grad_scores, line), at(dropped, line), by_key)
        cell, by_query = first * wide, (seen, count, size)
        multiply((at(grad_values, cell), wide), (dropped, 1, pitch), (upstream, wide), by_query, True)
        multiply((at(grad_keys, cell), wide), (grad_scores, 1, pitch), (for_content, wide), by_query, True)
        multiply((grad_queries, wide), (grad_scores, pitch, 1), (at(keys, cell), wide), (count, seen, size), False)
        if head.is_relative:
            cell, offsets = (first + 1 - start - count) * wide, seen + count - 1
            window, grad_window = (at(head.positions, cell), wide), (at(grad_positions, cell), wide)
            multiply(grad_window, (by_offset, 1, pitch), (for_positions, wide), (offsets, count, size), True)
            multiply((grad_position_queries, wide), (by_offset, pitch, 1), window, (count, offsets, size), False)
            _add_lines(grad_biases, grad_position_queries, count, wide)
            _add_lines(at(grad_biases, wide), grad_queries, count, wide)
            _add_lines(grad_queries, grad_position_queries, 1, count * wide)
        write((at(grad_qkv, start * 3 * width), 3 * width), grad_queries, count, size)
    write((at(grad_qkv, width), 3 * width), grad_keys, frames, size)
    write((at(grad_qkv, 2 * width), 3 * width), grad_values, frames, size)
