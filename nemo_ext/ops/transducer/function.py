"""The joint and its loss as one node of autograd."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_ext.ops.transducer.grid import Grid
from nemo_ext.ops.transducer.kernels import OTHERS, Kernels
from nemo_ext.ops.transducer.settings import HiddenLayer, LossSettings
from nemo_ext.ops.transducer.sparsity import cells_that_matter
from nemo_ext.ops.transducer.tiles import KeptCells, TiledJoint


class Problem(NamedTuple):
    """Everything but the tensors that take a gradient."""

    kernels: Kernels
    grid: Grid
    layer: HiddenLayer
    settings: LossSettings
    ignores_durations: Sequence[bool]


def solve(
    problem: Problem, inputs: tuple[Tensor, Tensor, Tensor, Tensor], *, keeps_cells: bool
) -> tuple[Tensor, KeptCells | None]:
    """The forward pass: each row's loss, and what a backward pass would need."""
    kernels, grid, layer, settings, ignores_durations = problem
    with torch.autocast(inputs[0].device.type, enabled=False):
        coordinates = grid.coordinates()
        cells = grid.cells(coordinates, draws_dropout=layer.dropout > 0)
        summaries = TiledJoint(kernels, inputs, layer, settings).summaries(cells)
        lattice = kernels.lattice(summaries, grid, coordinates, settings, ignores_durations)
        losses = (lattice.log_likelihoods * -settings.reported_scale).to(summaries.dtype)
        if not keeps_cells:
            return losses, None
        gradients, visits = lattice.gradients()
        kept = cells_that_matter(gradients, visits, coordinates.row, len(losses), settings.tolerance)
        return losses, KeptCells(
            cells[kept], coordinates.row[kept], summaries[kept, OTHERS], gradients[kept].to(losses)
        )


class JointAndLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, problem: Problem, encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        inputs = (encoded, predicted, weight, bias)
        losses, kept = solve(problem, inputs, keeps_cells=True)
        assert kept is not None
        ctx.problem = problem
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, losses.isfinite(), *kept)
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return (None,) * 5
        if torch.is_grad_enabled():
            raise RuntimeError(
                "the fused joint's kernels have no second derivative; use stock's joint, as NEMO_EXT=-joint does."
            )
        encoded, predicted, weight, bias, is_finite, *kept = ctx.saved_tensors
        kernels, grid, layer, settings, _ = ctx.problem
        needed = ctx.needs_input_grad[1:]
        with torch.autocast(encoded.device.type, enabled=False):
            gradients = TiledJoint(kernels, (encoded, predicted, weight, bias), layer, settings).gradients(
                KeptCells(*kept), upstream, for_inputs=any(needed[:2]), for_output_layer=any(needed[2:])
            )
        # No cell of a row without a finite loss was kept. Its own inputs must still tell a gradient scaler.
        has_failed = ~is_finite & (upstream != 0)
        for gradient, places in zip(gradients[:2], (grid.frame_places, grid.position_places), strict=True):
            if gradient is not None:
                gradient.masked_fill_(has_failed[places[0], None], math.nan)
        return None, *(gradient if wanted else None for gradient, wanted in zip(gradients, needed, strict=True))
