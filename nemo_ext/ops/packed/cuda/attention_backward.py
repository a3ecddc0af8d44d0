"""Attention's gradients: one kernel for the queries and the positions, and one for the keys and the values.

Both compute the scores again. Each query owns its line of the gradient by offset, so nothing needs an atomic.
"""

import torch
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.packed.cuda.attention import (
    attention_tile,
    by_head,
    find_tile,
    head_cells,
    load_queries,
    position_queries,
    scaled_scores,
    spans,
    visible_keys,
)
from nemo_ext.ops.packed.cuda.common import (
    column_tile,
    dot,
    drop,
    load,
    round_to,
    store,
    sums_shape,
    tile_position,
)
from nemo_ext.ops.packed.layout import OFFSET_ALIGNMENT, Layout
from nemo_ext.ops.packed.operands import AttentionSums, Dropout, Relative
from nemo_ext.ops.triton_tools import AnyAddress, kernel, launch

_ALIGNMENT = tl.constexpr(OFFSET_ALIGNMENT)


@kernel
def _query_gradients(
    grad_qkv: tl.tensor,
    grad_by_offset: tl.tensor,
    deltas: tl.tensor,
    grad: tl.tensor,
    lse: tl.tensor,
    qkv: tl.tensor,
    by_offset: tl.tensor,
    content_bias: tl.tensor,
    starts: AnyAddress,
    first_row: tl.int32,
    row_tiles: tl.int32,
    span_start: tl.int64,
    span_end: tl.int64,
    offsets: tl.int64,
    centre: tl.int32,
    left: tl.int32,
    right: tl.int32,
    chunk: tl.int32,
    seeds: AnyAddress,
    site: tl.int32,
    threshold: tl.int32,
    scale: tl.float32,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    UNITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A first sweep of the keys finds each query's delta, the sum of its weights times their gradients.

    FlashAttention takes delta from the stored context instead. In half precision that is biased, and the bias builds
    up in the positions' gradient until training diverges.
    """
    head, start, length, first_query = find_tile(starts, first_row, row_tiles, HEADS, BLOCK_M)
    if (first_query >= tl.minimum(length, span_end - start)) | (start + first_query + BLOCK_M <= span_start):
        return
    WIDTH: tl.constexpr = HEADS * SIZE
    query = first_query + tl.arange(0, BLOCK_M)
    frame = start + query
    is_query = (query < length) & (frame >= span_start) & (frame < span_end)
    cells, is_unit = head_cells(start, query, head, WIDTH, SIZE, UNITS)
    grad_context = tl.load(grad + cells, is_query[:, None] & is_unit, 0)
    cells, _ = head_cells(start, query, head, 3 * WIDTH, SIZE, UNITS)
    queries = load_queries(qkv + cells, is_query[:, None] & is_unit, content_bias, head, SIZE, UNITS)
    first_key, end_key = visible_keys(query, length, left, right, chunk)
    line = frame * HEADS + head
    query_lse = load(lse + line, is_query)
    aligned_offsets = offsets // _ALIGNMENT * _ALIGNMENT  # the same number, but now the compiler can store vectors
    first_offset = ((span_end - span_start) * head + frame - span_start) * aligned_offsets
    offset_of_key_0 = first_offset + centre - query

    if by_offset is not None:
        for offset_start in range(0, aligned_offsets, BLOCK_N):
            offset = offset_start + tl.arange(0, BLOCK_N)[None, :]
            zeros = tl.full([BLOCK_M, BLOCK_N], 0, tl.float32)
            store(
                grad_by_offset + first_offset[:, None] + offset, zeros, is_query[:, None] & (offset < aligned_offsets)
            )
        tl.debug_barrier()  # Other threads overwrite these zeros.

    delta, grad_queries = tl.full([BLOCK_M], 0, tl.float32), tl.full([BLOCK_M, UNITS], 0, tl.float32)
    total = tl.full([BLOCK_M], 0, tl.float32)
    for sweep in tl.static_range(2):
        for key_start in range(tl.min(first_key), tl.max(end_key), BLOCK_N):
            key = key_start + tl.arange(0, BLOCK_N)
            key_cells, _ = head_cells(start, key, head, 3 * WIDTH, SIZE, UNITS)
            is_key = (key < length)[:, None] & is_unit
            keys, values = tl.load(qkv + WIDTH + key_cells, is_key, 0), tl.load(qkv + 2 * WIDTH + key_cells, is_key, 0)
            is_visible = is_query[:, None] & (key[None, :] >= first_key[:, None]) & (key[None, :] < end_key[:, None])
            offset_cells = offset_of_key_0[:, None] + key[None, :]
            scores = scaled_scores(dot(queries, tl.trans(keys)), by_offset, offset_cells, is_visible, SIZE)
            weights = tl.exp(scores - query_lse[:, None])
            grad_dropped = dot(grad_context, tl.trans(values))
            grad_weights = drop(grad_dropped, seeds, site, threshold, scale, line[:, None], key[None, :])
            if sweep == 0:
                delta += tl.sum(weights * grad_weights, 1)
                total += tl.sum(weights, 1)
            else:
                grad_scores = round_to(weights * (grad_weights - delta[:, None]) * SIZE**-0.5, keys.dtype)
                grad_queries += dot(grad_scores, keys)
                if by_offset is not None:
                    tl.store(grad_by_offset + offset_cells, grad_scores, is_visible)
        if sweep == 0:
            delta /= tl.where(total == 0, 1, total)  # The total is 1, but for the rounding of its logarithm.
    tl.store(deltas + line, delta, is_query)
    store(grad_qkv + cells, grad_queries, is_query[:, None] & is_unit)


@kernel
def _key_gradients(
    grad_qkv: tl.tensor,
    deltas: tl.tensor,
    grad: tl.tensor,
    lse: tl.tensor,
    qkv: tl.tensor,
    by_offset: tl.tensor,
    content_bias: tl.tensor,
    starts: AnyAddress,
    first_row: tl.int32,
    row_tiles: tl.int32,
    span_start: tl.int64,
    span_end: tl.int64,
    offsets: tl.int64,
    centre: tl.int32,
    left: tl.int32,
    right: tl.int32,
    chunk: tl.int32,
    seeds: AnyAddress,
    site: tl.int32,
    threshold: tl.int32,
    scale: tl.float32,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    UNITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A program takes `BLOCK_M` keys of one head, so its tiles of scores are `[keys, queries]`."""
    head, start, length, block_start = find_tile(starts, first_row, row_tiles, HEADS, BLOCK_M)
    if block_start >= length:
        return
    WIDTH: tl.constexpr = HEADS * SIZE
    key = block_start + tl.arange(0, BLOCK_M)
    key_cells, is_unit = head_cells(start, key, head, 3 * WIDTH, SIZE, UNITS)
    is_key = (key < length)[:, None] & is_unit
    keys, values = tl.load(qkv + WIDTH + key_cells, is_key, 0), tl.load(qkv + 2 * WIDTH + key_cells, is_key, 0)
    # Where the row began in an earlier span, this one adds to that one's gradients.
    is_carried = (key < tl.where(start < span_start, length, 0))[:, None] & is_unit
    grad_keys = load(grad_qkv + WIDTH + key_cells, is_carried)
    grad_values = load(grad_qkv + 2 * WIDTH + key_cells, is_carried)

    first_query = tl.maximum(block_start - right - chunk + 1, tl.maximum(span_start - start, 0)).to(tl.int32)
    end_query = tl.minimum(block_start + BLOCK_M + left + chunk - 1, tl.minimum(span_end - start, length)).to(tl.int32)
    for query_start in range(first_query, end_query, BLOCK_N):
        query = query_start + tl.arange(0, BLOCK_N)
        frame, is_query = start + query, query < end_query
        cells, _ = head_cells(start, query, head, WIDTH, SIZE, UNITS)
        grad_context = tl.load(grad + cells, is_query[:, None] & is_unit, 0)
        cells, _ = head_cells(start, query, head, 3 * WIDTH, SIZE, UNITS)
        queries = load_queries(qkv + cells, is_query[:, None] & is_unit, content_bias, head, SIZE, UNITS)
        first_key, end_key = visible_keys(query, length, left, right, chunk)
        is_visible = is_query[None, :] & (key[:, None] >= first_key[None, :]) & (key[:, None] < end_key[None, :])
        offset_of_key_0 = ((span_end - span_start) * head + frame - span_start) * offsets + centre - query
        offset_cells, line = offset_of_key_0[None, :] + key[:, None], frame * HEADS + head
        scores = scaled_scores(dot(keys, tl.trans(queries)), by_offset, offset_cells, is_visible, SIZE)
        weights = tl.exp(scores - load(lse + line, is_query)[None, :])
        dropped = drop(weights, seeds, site, threshold, scale, line[None, :], key[:, None])
        grad_values += dot(round_to(dropped, values.dtype), grad_context)
        grad_scores = dropped * dot(values, tl.trans(grad_context)) - weights * load(deltas + line, is_query)[None, :]
        grad_keys += dot(round_to(grad_scores * SIZE**-0.5, keys.dtype), queries)
    store(grad_qkv + WIDTH + key_cells, grad_keys, is_key)
    store(grad_qkv + 2 * WIDTH + key_cells, grad_values, is_key)


@kernel
def _bias_gradients(
    grad_qkv: tl.tensor,
    qkv_bias_sums: AnyAddress,
    content_bias_sums: AnyAddress,
    position_bias_sums: AnyAddress,
    through_positions: tl.tensor,
    frames: tl.int64,
    parts: tl.int64,
    pitch: tl.int64,
    WIDTH: tl.constexpr,
    FRAMES: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """Sum the biases' gradients over the frames, and add `through_positions` to the queries' gradient."""
    part, units = tile_position(WIDTH, UNITS)
    unit, is_unit = units[None, :], units < WIDTH
    content_total = tl.full([FRAMES, UNITS], 0, tl.float32)
    position_total, value_total = content_total, content_total
    for start in range(part * FRAMES, frames, parts * FRAMES):
        frame = (start + tl.arange(0, FRAMES).to(tl.int64))[:, None]
        cell, mask = grad_qkv + frame * (3 * WIDTH) + unit, (frame < frames) & (unit < WIDTH)
        content = load(cell, mask)
        content_total += content
        if through_positions is not None:
            position = load(through_positions + frame * WIDTH + unit, mask)
            position_total += position
            store(cell, content + position, mask)
        if qkv_bias_sums is not None:
            value_total += load(cell + 2 * WIDTH, mask)
    own = part * pitch + units
    if through_positions is not None:
        tl.store(content_bias_sums + own, tl.sum(content_total, 0), is_unit)
        tl.store(position_bias_sums + own, tl.sum(position_total, 0), is_unit)
    if qkv_bias_sums is not None:
        tl.store(qkv_bias_sums + own, tl.sum(content_total + position_total, 0), is_unit)
        tl.store(qkv_bias_sums + WIDTH + own, 0.0, is_unit)  # The keys' bias shifts all of a query's scores alike.
        tl.store(qkv_bias_sums + 2 * WIDTH + own, tl.sum(value_total, 0), is_unit)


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
    (frames, width), grad_qkv, deltas = grad.shape, torch.empty_like(qkv), torch.empty_like(kept)
    tile = attention_tile(heads, width, qkv.dtype, qkv.device)
    by_offset = grad_by_offset = content_bias = through_positions = grad_positions = None
    if relative is not None:
        queries, positions = position_queries(qkv, relative), by_head(relative.positions, heads)
        content_bias, through_positions = relative.content_bias, torch.empty_like(grad)
        grad_positions = (torch.empty_like if frames else torch.zeros_like)(relative.positions)
    for span in spans(layout, heads, relative is not None):
        if relative is not None:
            by_offset = torch.bmm(span.of(queries), positions.mT)
            grad_by_offset = torch.empty_like(by_offset)
        programs, geometry = span.grid(layout, tile)
        inputs = (grad, kept, qkv, by_offset, content_bias, *geometry, *dropout)
        launch(_query_gradients, programs, (grad_qkv, grad_by_offset, deltas), *inputs, **tile)
        launch(_key_gradients, programs, (grad_qkv,), deltas, *inputs, **tile)
        if grad_by_offset is not None and through_positions is not None and grad_positions is not None:
            span.of(by_head(through_positions, heads)).baddbmm_(grad_by_offset, positions, beta=0)
            by_head(grad_positions, heads).baddbmm_(grad_by_offset.mT, span.of(queries), beta=1 if span.start else 0)
    if (any_sums := sums.qkv_bias if relative is None else sums.content_bias) is not None:
        (parts, pitch), (columns, tile) = sums_shape(any_sums), column_tile(width)
        launch(_bias_gradients, parts * columns, (grad_qkv, *sums), through_positions, frames, parts, pitch, **tile)
    return grad_qkv, grad_positions
