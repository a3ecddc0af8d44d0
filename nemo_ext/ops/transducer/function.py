"""The joint and its loss as one autograd function.

Both passes go over the cells a tile at a time, so only one tile's logits ever exist. The backward pass computes the
logits again, and skips the cells whose gradient is negligible.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_ext.ops.transducer.grid import Grid
from nemo_ext.ops.transducer.reference import DURATIONS, OTHERS, Kernels
from nemo_ext.ops.transducer.settings import HiddenLayer, LossSettings

_BINS_PER_OCTAVE, _OCTAVES = 4, 128

# Values in a tile: enough for full-speed products on a CPU, and for few launches on a GPU.
TILE_VALUES = {"cpu": 2**24, "other": 2**27}
_ALIGNMENT = 8  # cuBLAS's fast kernels need rows of a multiple of 16 bytes, and blank makes most vocabularies odd


class Call(NamedTuple):
    """Everything but the tensors that take a gradient."""

    kernels: Kernels
    grid: Grid
    layer: HiddenLayer
    settings: LossSettings
    ignores_durations: Sequence[bool]


class KeptCells(NamedTuple):
    """What the backward pass needs: lines of `Grid.cells`, and each one's row, `OTHERS` and summary's gradient."""

    cells: Tensor
    row: Tensor
    others: Tensor
    gradients: Tensor


def forward_pass(
    call: Call, inputs: tuple[Tensor, Tensor, Tensor, Tensor], *, keeps_cells: bool
) -> tuple[Tensor, KeptCells | None]:
    """Each row's loss, and with `keeps_cells`, what the backward pass needs."""
    kernels, grid, layer, settings, ignores_durations = call
    with torch.autocast(inputs[0].device.type, enabled=False):
        coordinates = grid.coordinates()
        cells = grid.cells(coordinates, draws_dropout=layer.dropout > 0)
        summaries = TiledJoint(kernels, inputs, layer, settings).summaries(cells)
        lattice = kernels.lattice(summaries, grid, coordinates, settings, ignores_durations)
        losses = (lattice.log_likelihoods * -settings.reported_scale).to(summaries.dtype)
        if not keeps_cells:
            return losses, None
        gradients, occupancy = lattice.gradients()
        kept = cells_that_matter(gradients, occupancy, coordinates.row, len(losses), settings.tolerance)
        return losses, KeptCells(
            cells[kept], coordinates.row[kept], summaries[kept, OTHERS], gradients[kept].to(losses)
        )


class JointAndLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        inputs = (encoded, predicted, weight, bias)
        losses, kept = forward_pass(call, inputs, keeps_cells=True)
        assert kept is not None
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, losses.isfinite(), *kept)
        return losses

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_losses is None:
            return (None,) * 5
        if torch.is_grad_enabled():
            raise RuntimeError(
                "the fused joint's kernels have no second derivative; use stock's joint, as NEMO_EXT=-joint does."
            )
        encoded, predicted, weight, bias, is_finite, *kept = ctx.saved_tensors
        kernels, grid, layer, settings, _ = ctx.call
        needed = ctx.needs_input_grad[1:]
        with torch.autocast(encoded.device.type, enabled=False):
            gradients = TiledJoint(kernels, (encoded, predicted, weight, bias), layer, settings).gradients(
                KeptCells(*kept), grad_losses, for_inputs=any(needed[:2]), for_output_layer=any(needed[2:])
            )
        # A row whose loss is not finite kept no cells. It gets NaN gradients, so that a gradient scaler skips the step.
        has_failed = ~is_finite & (grad_losses != 0)
        for gradient, places in zip(gradients[:2], (grid.frame_places, grid.position_places), strict=True):
            if gradient is not None:
                gradient.masked_fill_(has_failed[places[0], None], math.nan)
        return None, *(gradient if wanted else None for gradient, wanted in zip(gradients, needed, strict=True))


def cells_that_matter(gradients: Tensor, occupancy: Tensor, row: Tensor, rows: int, tolerance: float) -> Tensor:
    """The indices of the cells that remain after each row drops those of lowest occupancy. It syncs with the host.

    A cell's gradient, summed in absolute value over its logits, is at most twice its occupancy for each softmax. So a
    budget of occupancy keeps what is skipped under `tolerance` of the row's gradient, however small training has made
    that gradient. What is skipped is then also under `tolerance` of the row's occupancy.
    """
    if not tolerance:
        return (occupancy > 0).nonzero()[:, 0]
    softmaxes = 2 if gradients.shape[1] > DURATIONS else 1
    budget = occupancy.new_zeros(rows).index_add_(0, row, gradients.abs().sum(1)) * (tolerance / (2 * softmaxes))
    # A histogram of each row's occupancy does the work of a sort.
    bins = _BINS_PER_OCTAVE * _OCTAVES
    slot = row * bins + (occupancy.log2() * _BINS_PER_OCTAVE + bins).clamp_(0, bins - 1).long()
    up_to_slot = occupancy.new_zeros(rows * bins).index_add_(0, slot, occupancy).view(rows, bins).cumsum(1)
    return torch.gt(up_to_slot, budget[:, None]).flatten()[slot].nonzero()[:, 0]


class TiledJoint:
    """The products run in the dtype of `encoded`; every sum around them is at least float32."""

    def __init__(
        self,
        kernels: Kernels,
        inputs: tuple[Tensor, Tensor, Tensor, Tensor],
        layer: HiddenLayer,
        settings: LossSettings,
    ) -> None:
        encoded, predicted, weight, bias = (tensor.detach().to(inputs[0].dtype).contiguous() for tensor in inputs)
        self.kernels, self.layer, self.settings = kernels, layer, settings
        self.encoded, self.predicted = encoded, predicted
        self.outputs, self.classes = len(weight), len(weight) - len(settings.durations)
        # The padded logits are zero. Gradients overwrite the logits in place, so theirs are zero too.
        spare = -self.outputs % _ALIGNMENT
        self.weight = torch.nn.functional.pad(weight, (0, 0, 0, spare))
        self.bias = torch.nn.functional.pad(bias, (0, spare))
        self.wide = torch.promote_types(encoded.dtype, torch.float32)

    def summaries(self, cells: Tensor) -> Tensor:
        summaries = self.encoded.new_empty((len(cells), DURATIONS + len(self.settings.durations)), dtype=self.wide)
        for tile, own_cells, _, logits in self._tiles(cells):
            self.kernels.summarize(summaries[tile], logits, own_cells, self.classes, self.settings.blank)
            if self.settings.durations:
                summaries[tile, DURATIONS:] = logits[:, self.classes : self.outputs]
        return summaries

    def gradients(
        self, kept: KeptCells, grad_losses: Tensor, *, for_inputs: bool, for_output_layer: bool
    ) -> list[Tensor | None]:
        """The gradients of `encoded`, `predicted`, the weight and the bias, given that of each row's loss."""
        wanted = {"encoded": for_inputs, "predicted": for_inputs, "weight": for_output_layer, "bias": for_output_layer}
        sums = {name: torch.zeros_like(getattr(self, name), dtype=self.wide) for name in wanted if wanted[name]}
        scales = grad_losses.to(self.wide)[kept.row, None]
        scaled = kept.gradients * scales
        for tile, cells, hidden, logits in self._tiles(kept.cells):
            gradient = self._logit_gradients(logits, scaled[tile], kept.others[tile], cells, scales[tile])
            if for_output_layer:
                _add_product(sums["weight"], gradient.T, hidden)
                sums["bias"] += gradient.sum(0, dtype=self.wide)
            if for_inputs:
                grad_hidden = torch.mm(gradient, self.weight, out=hidden)
                self.kernels.hidden_backward(
                    (sums["encoded"], sums["predicted"]),
                    grad_hidden,
                    self.encoded,
                    self.predicted,
                    cells,
                    self.layer,
                )
        if for_output_layer:
            sums["weight"], sums["bias"] = sums["weight"][: self.outputs], sums["bias"][: self.outputs]
        return [sums.get(name) for name in wanted]

    def _tiles(self, cells: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """Each tile's place, cells, hidden units and logits. The next tile overwrites them."""
        outputs, width = self.weight.shape
        most = max(1, TILE_VALUES["cpu" if cells.is_cpu else "other"] // (outputs + 2 * width))
        size = _ceil_ratio(len(cells), _ceil_ratio(len(cells), most) or 1) or 1  # equal tiles, and no sliver at the end
        hidden, logits = self.weight.new_empty((size, width)), self.weight.new_empty((size, outputs))
        for start in range(0, len(cells), size):
            own_cells = cells[tile := slice(start, start + size)]
            if (count := len(own_cells)) < size:
                hidden, logits = hidden[:count], logits[:count]
            self.kernels.hidden_forward(hidden, self.encoded, self.predicted, own_cells, self.layer)
            yield tile, own_cells, hidden, torch.addmm(self.bias, hidden, self.weight.T, out=logits)

    def _logit_gradients(self, logits: Tensor, scaled: Tensor, others: Tensor, cells: Tensor, scales: Tensor) -> Tensor:
        """Overwrite `logits` with their gradients."""
        clamp, real = self.settings.clamp, logits[:, : self.outputs]
        probabilities = real.softmax(1, dtype=self.wide) if clamp and clamp.through_log_softmax else None
        self.kernels.summarize_backward(logits, scaled, others, cells, self.classes, self.settings.blank)
        if self.settings.durations:
            real[:, self.classes :] = scaled[:, DURATIONS:]
        if clamp:
            limit = (clamp.limit * (torch.ones_like(scales) if clamp.after_scaling else scales.abs())).to(real.dtype)
            real[:, : self.classes].clamp_(-limit, limit)
        if probabilities is not None:
            real -= probabilities.mul_(real.sum(1, keepdim=True, dtype=self.wide))
        return logits


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


def _ceil_ratio(count: int, size: int) -> int:
    return -(-count // size)
