"""A transducer's joint and loss together, over real cells only, with no logits kept and a sparse backward pass."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_ext.errors import InputError
from nemo_ext.ops.backend import KERNEL_DTYPES, KernelSet, noise
from nemo_ext.ops.custom_op import needs_gradient
from nemo_ext.ops.transducer import reference
from nemo_ext.ops.transducer.function import Call, JointAndLoss, KeptCells, TiledJoint, forward_pass
from nemo_ext.ops.transducer.grid import DROPOUT_KEY, Grid
from nemo_ext.ops.transducer.reference import OTHERS, Kernels
from nemo_ext.ops.transducer.settings import RELU, HiddenLayer, LossSettings

# The probe's joint.
_CLASSES, _WIDTH = 37, 21
_SETTINGS = LossSettings(blank=_CLASSES - 1, durations=(0, 1, 2), sigma=0.05)
_RESULTS = ("losses", "encoder gradients", "decoder gradients", "weight gradients", "bias gradients")


class Variant(NamedTuple):
    activation: int
    dtype: torch.dtype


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
    kernels = KERNEL_SET.kernels(backend, encoded.device, Variant(layer.activation, encoded.dtype), unsupported)
    if not settings.durations or ignores_durations is None:
        ignores_durations = [not settings.durations] * rows
    call = Call(kernels, grid, layer, settings, ignores_durations)
    if needs_gradient(*inputs):
        return JointAndLoss.apply(call, *inputs)
    return forward_pass(call, inputs, keeps_cells=False)[0]


def _check(inputs: Sequence[Tensor], grid: Grid, settings: LossSettings) -> None:
    """The kernels check no bounds, so the sizes are checked here."""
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
        raise InputError(
            f"durations={list(settings.durations)} is not valid; use no negative duration, and at least one above 0."
        )


def probe(kernels: Kernels, device: torch.device, variant: Variant) -> None:
    """Compare losses and gradients, on a TDT row and an RNN-T row, with dropout."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        actual, expected = (_both_passes(each, device, variant) for each in (kernels, reference))
    # A product may round its operands to TF32, or its result to half precision.
    tolerance = max(2e-3, 4 * torch.finfo(variant.dtype).eps)
    for name, ours, theirs in zip(_RESULTS, actual, expected, strict=True):
        assert ours is not None and theirs is not None
        if not (error := (ours - theirs).norm() / theirs.norm()) <= tolerance:
            raise AssertionError(f"{name} off by {error:.3g}")


def _both_passes(kernels: Kernels, device: torch.device, variant: Variant) -> list[Tensor | None]:
    tensor = partial(torch.tensor, device=device)
    grid = Grid.read(tensor([4, 2]), tensor([[3, 35], [0, 0]]), tensor([2, 1]), classes=_CLASSES, blank=_SETTINGS.blank)
    values = (noise(51, _WIDTH, device=device) / 2).to(variant.dtype)
    encoded, predicted, weight = values.split([6, 5, 40])
    layer = HiddenLayer(variant.activation, dropout=0.25)
    joint = TiledJoint(kernels, (encoded, predicted, weight, weight[:, 0]), layer, _SETTINGS)
    coordinates = grid.coordinates()
    cells = grid.cells(coordinates, draws_dropout=False)
    cells[:, DROPOUT_KEY] = torch.arange(len(cells), device=device) * (2**28 - 57)
    summaries = joint.summaries(cells)
    lattice = kernels.lattice(summaries, grid, coordinates, _SETTINGS, [False, True])
    kept = KeptCells(cells, coordinates.row, summaries[:, OTHERS].contiguous(), lattice.gradients()[0].float())
    return [
        lattice.log_likelihoods,
        *joint.gradients(kept, tensor([1.0, -2.0]), for_inputs=True, for_output_layer=True),
    ]


def load(backend: str) -> Kernels:
    if backend == "numba":
        from nemo_ext.ops.transducer import cpu

        return cpu
    from nemo_ext.ops.transducer import cuda

    return cuda


KERNEL_SET = KernelSet[Kernels, Variant](
    "transducer", reference=reference, load=load, probe=probe, typical_variants=[Variant(RELU, torch.float32)]
)
