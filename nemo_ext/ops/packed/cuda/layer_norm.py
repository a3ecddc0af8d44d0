"""Bias, dropout, the residual sum and the next layer norm, in one pass. A program holds whole frames."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.packed.cuda.common import drop, load, power_of_two, round_to, store, sums_shape
from nemo_ext.ops.packed.operands import Affine, Dropout, Epilogue, Norm
from nemo_ext.ops.triton_tools import AnyAddress, blocks, kernel, launch

_TILE_CELLS, _CELLS_PER_WARP = 2048, 256


@triton.jit
def _standardized(x: tl.tensor, mask: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    centred = tl.where(mask, x - tl.sum(x, 1)[:, None] / WIDTH, 0)
    inverse_deviation = tl.where(mask, 1 / tl.sqrt(tl.sum(centred * centred, 1)[:, None] / WIDTH + eps), 0)
    return centred * inverse_deviation, inverse_deviation


@kernel
def _residual_norm(
    normed: tl.tensor,
    residual: tl.tensor,
    x: tl.tensor,
    branch: tl.tensor,
    branch_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.float32,
    seeds: AnyAddress,
    site: tl.int32,
    threshold: tl.int32,
    scale: tl.float32,
    frames: tl.int64,
    WIDTH: tl.constexpr,
    FRAMES: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    frame = (tl.program_id(0).to(tl.int64) * FRAMES + tl.arange(0, FRAMES))[:, None]
    unit = tl.arange(0, UNITS)[None, :]
    cell, mask = frame * WIDTH + unit, (frame < frames) & (unit < WIDTH)
    value = load(x + cell, mask)
    if branch is not None:
        update = load(branch + cell, mask)
        if branch_bias is not None:
            update += load(branch_bias + unit, unit < WIDTH)
        rounded = round_to(value + drop(update, seeds, site, threshold, scale, frame, unit), residual.dtype.element_ty)
        tl.store(residual + cell, rounded, mask)
        value = rounded.to(tl.float32)
    standardized, _ = _standardized(value, mask, eps, WIDTH)
    store(normed + cell, standardized * load(weight + unit, unit < WIDTH) + load(bias + unit, unit < WIDTH), mask)


@kernel
def _residual_norm_backward(
    grad_x: tl.tensor,
    grad_branch: tl.tensor,
    normed: tl.tensor,
    weight_sums: AnyAddress,
    bias_sums: AnyAddress,
    branch_bias_sums: AnyAddress,
    grad_normed: tl.tensor,
    grad_residual: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.float32,
    seeds: AnyAddress,
    site: tl.int32,
    threshold: tl.int32,
    scale: tl.float32,
    frames: tl.int64,
    parts: tl.int64,
    pitch: tl.int64,
    WIDTH: tl.constexpr,
    FRAMES: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    part, units = tl.program_id(0).to(tl.int64), tl.arange(0, UNITS)
    unit = units[None, :]
    gain, shift = load(weight + unit, unit < WIDTH), load(bias + unit, unit < WIDTH)
    weight_total = tl.full([FRAMES, UNITS], 0, tl.float32)
    bias_total, branch_bias_total = weight_total, weight_total
    for start in range(part * FRAMES, frames, parts * FRAMES):
        frame = (start + tl.arange(0, FRAMES).to(tl.int64))[:, None]
        cell, mask = frame * WIDTH + unit, (frame < frames) & (unit < WIDTH)
        standardized, inverse_deviation = _standardized(load(residual + cell, mask), mask, eps, WIDTH)
        if normed is not None:
            store(normed + cell, standardized * gain + shift, mask)
        grad = load(grad_normed + cell, mask)
        weight_total += grad * standardized
        bias_total += grad
        grad *= gain
        through_statistics = tl.sum(grad, 1)[:, None] + standardized * tl.sum(grad * standardized, 1)[:, None]
        grad = (grad - through_statistics / WIDTH) * inverse_deviation
        if grad_residual is not None:
            grad += load(grad_residual + cell, mask)
        store(grad_x + cell, grad, mask)
        if grad_branch is not None:
            grad = drop(grad, seeds, site, threshold, scale, frame, unit)
            store(grad_branch + cell, grad, mask)
            branch_bias_total += grad
    own = part * pitch + units
    tl.store(weight_sums + own, tl.sum(weight_total, 0), units < WIDTH)
    tl.store(bias_sums + own, tl.sum(bias_total, 0), units < WIDTH)
    if branch_bias_sums is not None:
        tl.store(branch_bias_sums + own, tl.sum(branch_bias_total, 0), units < WIDTH)


@functools.cache
def _tile(width: int) -> dict[str, int]:
    units = power_of_two(width)
    frames = min(max(_TILE_CELLS // units, 1), 64)
    return {
        "WIDTH": width,
        "FRAMES": frames,
        "UNITS": units,
        "num_warps": min(blocks(frames * units, _CELLS_PER_WARP), 16),
    }


def _dropout(epilogue: Epilogue | None) -> tuple[object, ...]:
    """The `seeds`, `site`, `threshold` and `scale` arguments."""
    if epilogue is None:
        return Dropout()
    return *epilogue.dropout[:3], epilogue.dropout.scale * epilogue.factor


def residual_norm(
    x: Tensor, branch: Tensor | None, epilogue: Epilogue | None, norm: Norm, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    (frames, width), bias = x.shape, None if epilogue is None else epilogue.bias
    normed, residual = torch.empty_like(x, dtype=dtype), None if branch is None else torch.empty_like(x)
    inputs, tile = (x, branch, bias, *norm, *_dropout(epilogue), frames), _tile(width)
    launch(_residual_norm, blocks(frames, tile["FRAMES"]), (normed, residual), *inputs, **tile)
    return x if residual is None else residual, normed


def residual_norm_backward(
    grad_normed: Tensor,
    grad_residual: Tensor | None,
    residual: Tensor,
    epilogue: Epilogue | None,
    norm: Norm,
    norm_sums: Affine,
    bias_sums: Tensor | None,
    needs_normed: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    (frames, width), (parts, pitch) = residual.shape, sums_shape(norm_sums.weight)
    results = (
        torch.empty_like(residual),
        None if epilogue is None else torch.empty_like(residual, dtype=epilogue.dtype),
        torch.empty_like(grad_normed) if needs_normed else None,
    )
    inputs = (grad_normed, grad_residual, residual, *norm, *_dropout(epilogue), frames, parts, pitch)
    launch(_residual_norm_backward, parts, (*results, *norm_sums, bias_sums), *inputs, **_tile(width))
    return results
