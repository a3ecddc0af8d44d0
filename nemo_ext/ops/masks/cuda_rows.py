"""Time warp and each row's mean in Triton, one pass each."""

import torch
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.triton_tools import blocks, kernel, launch

_BINS, _FRAMES = 16, 128
_FRAMES_SUMMED = 256


@kernel
def _warp(
    result: tl.tensor,
    features: tl.tensor,
    lengths: tl.tensor,
    warps: tl.tensor,
    bins: tl.int64,
    frames: tl.int64,
    BLOCK_BINS: tl.constexpr,
    BLOCK_FRAMES: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    bin_blocks, frame_blocks = tl.cdiv(bins, BLOCK_BINS), tl.cdiv(frames, BLOCK_FRAMES)
    row = program // frame_blocks // bin_blocks
    index = program // frame_blocks % bin_blocks * BLOCK_BINS + tl.arange(0, BLOCK_BINS)[:, None]
    frame = program % frame_blocks * BLOCK_FRAMES + tl.arange(0, BLOCK_FRAMES)[None, :]

    last = (tl.minimum(tl.maximum(tl.load(lengths + row), 1), frames) - 1).to(tl.float32)
    anchor, target, time = tl.load(warps + 2 * row), tl.load(warps + 2 * row + 1), frame.to(tl.float32)
    before = tl.div_rn(time * anchor, target)
    after = last - tl.div_rn((last - time) * (last - anchor), tl.maximum(last - target, 1.0))
    source = tl.where(time <= target, before, after)
    stays = time >= tl.where(anchor == target, 0.0, last)
    whole, weight = tl.where(stays, frame, source.to(tl.int64)), tl.where(stays, 0.0, source - tl.floor(source))

    line, is_cell = (row * bins + index) * frames, (index < bins) & (frame < frames)
    left = tl.load(features + line + whole, is_cell, 0).to(tl.float32)
    right = tl.load(features + line + whole + 1, is_cell & (weight > 0), 0).to(tl.float32)
    tl.store(result + line + frame, tl.where(weight > 0, left + weight * (right - left), left), is_cell)


@kernel
def _row_means(
    means: tl.tensor,
    features: tl.tensor,
    lengths: tl.tensor,
    bins: tl.int64,
    frames: tl.int64,
    BLOCK_BINS: tl.constexpr,
    BLOCK_FRAMES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.maximum(tl.load(lengths + row), 0), frames)
    sums = tl.zeros([BLOCK_BINS, BLOCK_FRAMES], tl.float32)
    for first_bin in range(0, bins, BLOCK_BINS):
        index = first_bin + tl.arange(0, BLOCK_BINS)[:, None]
        for first_frame in range(0, length, BLOCK_FRAMES):
            frame = first_frame + tl.arange(0, BLOCK_FRAMES)[None, :]
            cell = (row * bins + index) * frames + frame
            sums += tl.load(features + cell, (index < bins) & (frame < length), 0).to(tl.float32)
    tl.store(means + row, tl.sum(sums) / (tl.maximum(length, 1) * bins).to(tl.float32))


def warp(features: Tensor, lengths: Tensor, warps: Tensor) -> Tensor:
    (batch, bins, frames), features = features.shape, features.contiguous()
    result = torch.empty_like(features)
    programs = batch * blocks(bins, _BINS) * blocks(frames, _FRAMES)
    launch(_warp, programs, (result,), features, lengths, warps, bins, frames, BLOCK_BINS=_BINS, BLOCK_FRAMES=_FRAMES)
    return result


def row_means(features: Tensor, lengths: Tensor) -> Tensor:
    batch, bins, frames = features.shape
    means = features.new_empty(batch, dtype=torch.float32)
    launch(
        _row_means,
        batch,
        (means,),
        *(features.contiguous(), lengths, bins, frames),
        BLOCK_BINS=_BINS,
        BLOCK_FRAMES=_FRAMES_SUMMED,
        num_warps=8,
    )
    return means
