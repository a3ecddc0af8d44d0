"""Normalization in Triton: one program for each feature of each row, whose later passes hit the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.normalize.options import ALL_FEATURES, EPSILON, FIXED
from nemo_ext.ops.triton_tools import kernel, launch

_BLOCK = 1024
_EPSILON = tl.constexpr(EPSILON)


@triton.jit
def _line_moments(line: tl.tensor, length: tl.tensor, origin: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """The mean of `line - origin`, and the sum of squares around it."""
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, length, BLOCK):
        frame = start + tl.arange(0, BLOCK)
        values = tl.load(line + frame, frame < length, 0).to(tl.float32)
        sums += tl.where(frame < length, values - origin, 0)
    shift = tl.sum(sums) / tl.maximum(length, 1).to(tl.float32)
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, length, BLOCK):
        frame = start + tl.arange(0, BLOCK)
        values = tl.load(line + frame, frame < length, 0).to(tl.float32)
        centred = tl.where(frame < length, values - origin - shift, 0)
        squares += centred * centred
    return shift, tl.sum(squares)


@kernel
def _partial_moments(
    partials: tl.tensor, features: tl.tensor, lengths: tl.tensor, count: tl.int64, frames: tl.int64, BLOCK: tl.constexpr
) -> None:
    line = tl.program_id(0).to(tl.int64)
    row = line // count
    length = tl.minimum(tl.maximum(tl.load(lengths + row), 0), frames)
    # Saved with the moments, because normalizing in place overwrites it.
    origin = tl.load(features + row * count * frames, length > 0, 0).to(tl.float32)
    shift, squares = _line_moments(features + line * frames, length, origin, BLOCK)
    tl.store(partials + 3 * line, origin)
    tl.store(partials + 3 * line + 1, shift)
    tl.store(partials + 3 * line + 2, squares)


@kernel
def _normalize(
    result: tl.tensor,
    statistics: tl.tensor,
    features: tl.tensor,
    lengths: tl.tensor,
    given: tl.tensor,
    given_size: tl.int64,
    lines: tl.int64,
    count: tl.int64,
    frames: tl.int64,
    pad_value: tl.float32,
    IS_FIXED: tl.constexpr,
    MERGED_LINES: tl.constexpr,
    FILLS_PADDING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`given` holds the fixed statistics, or for `all_features` the results of `_partial_moments`.

    `MERGED_LINES` is then `count` rounded up to a power of two, and otherwise 0.
    """
    line = tl.program_id(0).to(tl.int64)
    row = line // count
    length = tl.minimum(tl.maximum(tl.load(lengths + row), 0), frames)
    source, target = features + line * frames, result + line * frames
    if IS_FIXED:
        origin, shift = tl.load(given + line % given_size), 0.0
        deviation = tl.load(given + given_size + line % given_size)
    else:
        if MERGED_LINES:
            member = tl.arange(0, MERGED_LINES)
            partials = given + 3 * (row * count + member)
            origin, shifts = tl.load(given + 3 * line), tl.load(partials + 1, member < count, 0)
            shift = tl.sum(shifts) / count.to(tl.float32)
            between = tl.where(member < count, shifts - shift, 0)
            squares = tl.sum(tl.load(partials + 2, member < count, 0) + between * between * length.to(tl.float32))
            cells = length * count
        else:
            origin = tl.load(source, length > 0, 0).to(tl.float32)
            shift, squares = _line_moments(source, length, origin, BLOCK)
            cells = length
        deviation = tl.sqrt(squares / tl.maximum(cells - 1, 1).to(tl.float32)) + _EPSILON
    tl.store(statistics + line, origin + shift)
    tl.store(statistics + lines + line, deviation)

    end = length if FILLS_PADDING else frames
    scale = 1 / deviation
    for start in range(0, frames, BLOCK):
        frame = start + tl.arange(0, BLOCK)
        values = tl.load(source + frame, frame < end, 0).to(tl.float32)
        tl.store(target + frame, tl.where(frame < end, (values - origin - shift) * scale, pad_value), frame < frames)


def normalize_into(
    result: Tensor, features: Tensor, lengths: Tensor, kind: int, fixed: Tensor | None, pad_value: float | None
) -> Tensor:
    """Write `result`, which may be `features` or have another dtype, and return the statistics. All contiguous."""
    batch, count, frames = features.shape
    lines = batch * count
    statistics = features.new_empty((2, batch, count), dtype=torch.float32)
    given = statistics if fixed is None else fixed
    if kind == ALL_FEATURES:
        given = features.new_empty((lines, 3), dtype=torch.float32)
        launch(_partial_moments, lines, (given,), features, lengths, count, frames, BLOCK=_BLOCK)
    launch(
        _normalize,
        lines,
        (result, statistics),
        *(features, lengths, given, given.shape[1], lines, count, frames, float(pad_value or 0)),
        IS_FIXED=kind == FIXED,
        MERGED_LINES=1 << (count - 1).bit_length() if kind == ALL_FEATURES else 0,
        FILLS_PADDING=pad_value is not None,
        BLOCK=_BLOCK,
    )
    return statistics


def normalize(
    features: Tensor, lengths: Tensor, kind: int, fixed: Tensor | None, pad_value: float | None
) -> tuple[Tensor, Tensor]:
    result = torch.empty_like(features)
    return result, normalize_into(result, features, lengths, kind, fixed, pad_value)
