"""The start-up check of a transducer's kernels: losses and gradients, for TDT and RNN-T, with dropout."""

from functools import partial

import torch
from torch import Tensor

from nemo_ext.ops.probe_tools import noise
from nemo_ext.ops.transducer import reference
from nemo_ext.ops.transducer.grid import DROPOUT_KEY, Grid
from nemo_ext.ops.transducer.kernels import OTHERS, Kernels, Variant
from nemo_ext.ops.transducer.settings import HiddenLayer, LossSettings
from nemo_ext.ops.transducer.tiles import KeptCells, TiledJoint

_CLASSES, _WIDTH = 37, 21
_SETTINGS = LossSettings(blank=_CLASSES - 1, durations=(0, 1, 2), sigma=0.05)
_RESULTS = ("losses", "encoder gradients", "decoder gradients", "weight gradients", "bias gradients")


def check(kernels: Kernels, device: torch.device, variant: Variant) -> None:
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        actual, expected = (_both_passes(each, device, variant) for each in (kernels, reference))
    # A product may round its operands to TF32, or its result to a narrow dtype.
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
