"""A transducer's joint and loss together, over real cells only, with no logits kept and a sparse backward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nemo_ext.errors import InputError
from nemo_ext.ops.backend import KERNEL_DTYPES
from nemo_ext.ops.op import Op
from nemo_ext.ops.operator import needs_gradient
from nemo_ext.ops.transducer import probe, reference
from nemo_ext.ops.transducer.function import JointAndLoss, Problem, solve
from nemo_ext.ops.transducer.grid import Grid
from nemo_ext.ops.transducer.kernels import Kernels, Variant, load
from nemo_ext.ops.transducer.settings import RELU, HiddenLayer, LossSettings

OP = Op[Kernels, Variant](
    "transducer", reference=reference, load=load, probe=probe.check, typical_variants=[Variant(RELU, torch.float32)]
)


def transducer_losses(
    encoded: Tensor,
    predicted: Tensor,
    weight: Tensor,
    bias: Tensor,
    grid: Grid,
    layer: HiddenLayer,
    settings: LossSettings,
    *,
    ignores_durations: Sequence[bool] | None = None,
    backend: str = "auto",
) -> Tensor:
    """Each row's loss, `[batch]`, for the logits `linear(layer(encoded[t] + predicted[u]), weight, bias)`.

    The products run in the dtype of `encoded`. A row without frames has a loss of 0.

    Args:
        encoded: projected encoder frames from `grid.pack_frames`, `[frames, width]`.
        predicted: projected decoder outputs from `grid.pack_positions`, `[positions, width]`.
        weight: `[tokens + 1 + durations, width]`.
        ignores_durations: the rows of a TDT batch that take RNN-T's loss over their tokens.

    Example:
        grid = Grid.read(frames, targets, target_lengths, classes=1025, blank=1024)
        encoded, predicted = grid.pack_frames(encoded), grid.pack_positions(predicted)
        losses = transducer_losses(encoded, predicted, weight, bias, grid, HiddenLayer(), LossSettings(blank=1024))
    """
    inputs, rows = (encoded, predicted, weight, bias), len(grid.frames)
    _check(inputs, grid, settings)
    if not grid.cell_count:
        nothing = sum(tensor.flatten()[:0].sum() for tensor in inputs)  # a zero that autograd can follow
        return encoded.new_zeros(rows, dtype=torch.float32) + nothing
    unsupported = "" if encoded.dtype in KERNEL_DTYPES else str(encoded.dtype)
    kernels = OP.kernels(backend, encoded.device, Variant(layer.activation, encoded.dtype), unsupported)
    if not settings.durations or ignores_durations is None:
        ignores_durations = [not settings.durations] * rows
    problem = Problem(kernels, grid, layer, settings, ignores_durations)
    if needs_gradient(*inputs):
        return JointAndLoss.apply(problem, *inputs)
    return solve(problem, inputs, keeps_cells=False)[0]


def _check(inputs: Sequence[Tensor], grid: Grid, settings: LossSettings) -> None:
    """The kernels trust these sizes."""
    outputs, width = inputs[2].shape
    expected = [(sum(grid.frames), width), (sum(grid.positions), width), (outputs, width), (outputs,)]
    if (shapes := [tuple(tensor.shape) for tensor in inputs]) != expected:
        raise InputError(f"the joint's inputs, weight and bias must have shapes {expected}; got {shapes}.")
    if (grid.classes, grid.blank) != (outputs - len(settings.durations), settings.blank):
        raise InputError(
            f"the transcripts were read for {grid.classes} classes with blank {grid.blank}, but the joint has "
            f"{outputs} outputs for {len(settings.durations)} durations and blank {settings.blank}."
        )
    if settings.durations and (min(settings.durations) < 0 or max(settings.durations) < 1):
        raise InputError(f"durations={list(settings.durations)} is not valid; use none below 0 and one above.")
