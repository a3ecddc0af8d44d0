"""Attention within each row, as in FlashAttention (Dao et al., 2022): the scores exist only a tile at a time.

The relative term is one batched product, `[heads, queries, offsets]`, which a kernel reads at `centre + key - query`.
Nothing is shifted, and under limited context only the visible offsets are computed. Where that product would be large,
the queries go a `Span` at a time.
"""

import bisect
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.packed.cuda.common import dot, drop, has_tensor_cores, load, power_of_two, round_to, store
from nemo_ext.ops.packed.layout import Layout
from nemo_ext.ops.packed.operands import Dropout, Relative
from nemo_ext.ops.triton_tools import AnyAddress, blocks, kernel, launch

SPAN_CELLS = 2**28
_NEG_INF = tl.constexpr(float("-inf"))
_LOWEST = tl.constexpr(-1e30)  # in place of -inf, whose difference from itself is NaN


@triton.jit
def find_tile(
    starts: tl.tensor, first_row: tl.tensor, row_tiles: tl.tensor, HEADS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple:
    """This program's head, its row's first frame and length, and its tile's first time in the row."""
    program = tl.program_id(0)
    tile, head, row = program % row_tiles, program // row_tiles % HEADS, first_row + program // row_tiles // HEADS
    start = tl.load(starts + row)
    return head, start, (tl.load(starts + row + 1) - start).to(tl.int32), tile * BLOCK


@triton.jit
def head_cells(
    start: tl.tensor, time: tl.tensor, head: tl.tensor, PITCH: tl.constexpr, SIZE: tl.constexpr, UNITS: tl.constexpr
) -> tuple:
    """The offsets of `[times, head size]` where frames are `PITCH` apart, and which of its columns are real."""
    unit = tl.arange(0, UNITS)[None, :]
    return (start + time[:, None]) * PITCH + head * SIZE + unit, unit < SIZE


@triton.jit
def load_queries(
    pointer: tl.tensor,
    mask: tl.tensor,
    content_bias: tl.tensor,
    head: tl.tensor,
    SIZE: tl.constexpr,
    UNITS: tl.constexpr,
) -> tl.tensor:
    queries = tl.load(pointer, mask, 0)
    if content_bias is not None:
        unit = tl.arange(0, UNITS)[None, :]
        queries = round_to(queries.to(tl.float32) + load(content_bias + head * SIZE + unit, unit < SIZE), queries.dtype)
    return queries


@triton.jit
def visible_keys(query: tl.tensor, length: tl.tensor, left: tl.tensor, right: tl.tensor, chunk: tl.tensor) -> tuple:
    """The half-open range of keys that each query sees."""
    chunk_start = query // chunk * chunk
    return tl.maximum(chunk_start - left, 0), tl.minimum(chunk_start + chunk + right, length)


@triton.jit
def scaled_scores(
    content: tl.tensor, by_offset: tl.tensor, cells: tl.tensor, is_visible: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    if by_offset is not None:
        content += load(by_offset + cells, is_visible)
    return tl.where(is_visible, content * SIZE**-0.5, _NEG_INF)


@kernel
def _attention(
    context: tl.tensor,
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
    """A program takes `BLOCK_M` queries of one head, and goes through their keys `BLOCK_N` at a time."""
    head, start, length, first_query = find_tile(starts, first_row, row_tiles, HEADS, BLOCK_M)
    if (first_query >= tl.minimum(length, span_end - start)) | (start + first_query + BLOCK_M <= span_start):
        return
    WIDTH: tl.constexpr = HEADS * SIZE
    query = first_query + tl.arange(0, BLOCK_M)
    frame = start + query
    is_query = (query < length) & (frame >= span_start) & (frame < span_end)
    cells, is_unit = head_cells(start, query, head, 3 * WIDTH, SIZE, UNITS)
    queries = load_queries(qkv + cells, is_query[:, None] & is_unit, content_bias, head, SIZE, UNITS)
    first_key, end_key = visible_keys(query, length, left, right, chunk)
    line = frame * HEADS + head
    offset_of_key_0 = ((span_end - span_start) * head + frame - span_start) * offsets + centre - query

    peak, total = tl.full([BLOCK_M], _LOWEST, tl.float32), tl.full([BLOCK_M], 0, tl.float32)
    result = tl.full([BLOCK_M, UNITS], 0, tl.float32)
    for key_start in range(tl.min(first_key), tl.max(end_key), BLOCK_N):
        key = key_start + tl.arange(0, BLOCK_N)
        key_cells, _ = head_cells(start, key, head, 3 * WIDTH, SIZE, UNITS)
        is_key = (key < length)[:, None] & is_unit
        content = dot(queries, tl.trans(tl.load(qkv + WIDTH + key_cells, is_key, 0)))
        is_visible = is_query[:, None] & (key[None, :] >= first_key[:, None]) & (key[None, :] < end_key[:, None])
        scores = scaled_scores(content, by_offset, offset_of_key_0[:, None] + key[None, :], is_visible, SIZE)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        peak, total = higher, total * decay + tl.sum(weights, 1)
        weights = drop(weights, seeds, site, threshold, scale, line[:, None], key[None, :])
        values = tl.load(qkv + 2 * WIDTH + key_cells, is_key, 0)
        result = result * decay[:, None] + dot(round_to(weights, values.dtype), values)
    total = tl.where(total == 0, 1, total)  # A query may see no key.
    cells, _ = head_cells(start, query, head, WIDTH, SIZE, UNITS)
    store(context + cells, result / total[:, None], is_query[:, None] & is_unit)
    tl.store(lse + line, peak + tl.log(total), is_query)


class Span(NamedTuple):
    """The queries from frame `start` to `end`, which lie in `rows` rows from `first_row` on."""

    start: int
    end: int
    first_row: int
    rows: int

    def grid(self, layout: Layout, tile: dict[str, int]) -> tuple[int, tuple[object, ...]]:
        """The number of programs, and the kernels' arguments from `starts` to `chunk`."""
        row_tiles = blocks(layout.longest, tile["BLOCK_M"])
        where = (layout.starts, self.first_row, row_tiles, self.start, self.end)
        return self.rows * tile["HEADS"] * row_tiles, (*where, layout.offsets, layout.centre, *layout.window)

    def of(self, by_head: Tensor) -> Tensor:
        """Its part of `[heads, frames, head size]`."""
        return by_head if self.end - self.start == by_head.shape[1] else by_head[:, self.start : self.end]


def spans(layout: Layout, heads: int, is_relative: bool) -> Iterator[Span]:
    size = max(SPAN_CELLS // (heads * layout.offsets) if is_relative else layout.frames, 1)
    for start in range(0, layout.frames, size):
        end = min(start + size, layout.frames)
        first_row = bisect.bisect_right(layout.host_starts, start) - 1
        yield Span(start, end, first_row, bisect.bisect_left(layout.host_starts, end) - first_row)


@functools.cache
def attention_tile(heads: int, width: int, dtype: torch.dtype, device: torch.device) -> dict[str, int]:
    """The kernels' compile-time sizes. The blocks are as large as the registers allow."""
    size = width // heads
    units = max(power_of_two(size), 16)
    if not has_tensor_cores(device):
        block_m, block_n, warps = 16, 16, 8
    elif units * dtype.itemsize <= 64:
        block_m, block_n, warps = 64, 64, 8
    elif dtype == torch.float32 or units > 128:
        block_m, block_n, warps = 32, 16, 8 if units > 64 else 4
    else:
        block_m, block_n, warps = 64, 32, 8 if units > 64 else 4
    return {
        "HEADS": heads,
        "SIZE": size,
        "UNITS": units,
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "num_warps": warps,
        "num_stages": 2,
    }


def by_head(x: Tensor, heads: int) -> Tensor:
    """A contiguous `[lines, width]` as `[heads, lines, head size]`."""
    lines, width = x.shape
    return x.as_strided((heads, lines, width // heads), (width // heads, width, 1))


def position_queries(qkv: Tensor, relative: Relative) -> Tensor:
    """The queries plus their bias for positions, `[heads, frames, head size]`."""
    (heads, size), frames = relative.position_bias.shape, qkv.shape[0]
    queries = qkv.as_strided((heads, frames, size), (size, 3 * heads * size, 1))
    return torch.add(queries, relative.position_bias.unsqueeze(1), out=qkv.new_empty(heads, frames, size))


def attention_bytes(layout: Layout, heads: int) -> int:
    return layout.frames * heads * torch.float32.itemsize


def attention(
    qkv: Tensor, relative: Relative | None, layout: Layout, heads: int, dropout: Dropout, for_backward: bool
) -> tuple[Tensor, Tensor | None]:
    """It keeps only the logarithm of each softmax's denominator."""
    frames, width = qkv.shape[0], qkv.shape[1] // 3
    results = qkv.new_empty(frames, width), qkv.new_empty(frames, heads, dtype=torch.float32)
    tile = attention_tile(heads, width, qkv.dtype, qkv.device)
    if relative is not None:
        queries, positions = position_queries(qkv, relative), by_head(relative.positions, heads).mT
    for span in spans(layout, heads, relative is not None):
        terms = (None, None) if relative is None else (torch.bmm(span.of(queries), positions), relative.content_bias)
        programs, geometry = span.grid(layout, tile)
        launch(_attention, programs, results, qkv, *terms, *geometry, *dropout, **tile)
    return results
