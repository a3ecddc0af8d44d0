"""The joint's two passes over the cells, a tile at a time, so that one tile's logits are all that ever exist."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_ext.ops.transducer.kernels import DURATIONS, Kernels
from nemo_ext.ops.transducer.settings import HiddenLayer, LossSettings

# Values in a tile: enough for full-speed products on a CPU, and for few launches on a GPU.
TILE_VALUES = {"cpu": 2**24, "other": 2**27}
_ALIGNMENT = 8  # cuBLAS's fast kernels need rows of a multiple of 16 bytes, and blank makes most vocabularies odd


class KeptCells(NamedTuple):
    """What the backward pass needs: rows of `Grid.cells`, and for each its row, `OTHERS` and summary's gradient."""

    cells: Tensor
    row: Tensor
    others: Tensor
    gradients: Tensor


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
        # The spare logits are zero, so they pass for zero gradients too.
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
        self, kept: KeptCells, upstream: Tensor, *, for_inputs: bool, for_output_layer: bool
    ) -> list[Tensor | None]:
        """For `encoded`, `predicted`, the weight and the bias, given the gradient of each row's loss."""
        wanted = {"encoded": for_inputs, "predicted": for_inputs, "weight": for_output_layer, "bias": for_output_layer}
        sums = {name: torch.zeros_like(getattr(self, name), dtype=self.wide) for name in wanted if wanted[name]}
        scales = upstream.to(self.wide)[kept.row, None]
        scaled = kept.gradients * scales
        for tile, cells, hidden, logits in self._tiles(kept.cells):
            gradient = self._logit_gradients(logits, scaled[tile], kept.others[tile], cells, scales[tile])
            if for_output_layer:
                _add_product(sums["weight"], gradient.T, hidden)
                sums["bias"] += gradient.sum(0, dtype=self.wide)
            if for_inputs:
                hidden_gradient = torch.mm(gradient, self.weight, out=hidden)
                self.kernels.add_input_gradients(
                    (sums["encoded"], sums["predicted"]),
                    hidden_gradient,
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
            self.kernels.fill_hidden(hidden, self.encoded, self.predicted, own_cells, self.layer)
            yield tile, own_cells, hidden, torch.addmm(self.bias, hidden, self.weight.T, out=logits)

    def _logit_gradients(self, logits: Tensor, scaled: Tensor, others: Tensor, cells: Tensor, scales: Tensor) -> Tensor:
        """Written over `logits`."""
        clamp, real = self.settings.clamp, logits[:, : self.outputs]
        probabilities = real.softmax(1, dtype=self.wide) if clamp and clamp.through_log_softmax else None
        self.kernels.spread_gradients(logits, scaled, others, cells, self.classes, self.settings.blank)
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
