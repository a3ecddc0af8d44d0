"""Choosing the cells that the backward pass visits."""

import torch
from torch import Tensor

from nemo_ext.ops.transducer.kernels import DURATIONS

_BINS_AN_OCTAVE, _OCTAVES = 4, 128


def cells_that_matter(gradients: Tensor, visits: Tensor, row: Tensor, rows: int, tolerance: float) -> Tensor:
    """The indices of the cells that remain when each row gives up its least visited ones. This is one host sync.

    A cell's gradient, summed in absolute value over its logits, is at most twice its visits for each softmax. So the
    budget keeps what is skipped under `tolerance` of the row's gradient, however small training has made that, and
    therefore also under `tolerance` of its visits.
    """
    if not tolerance:
        return (visits > 0).nonzero()[:, 0]
    softmaxes = 2 if gradients.shape[1] > DURATIONS else 1
    budget = visits.new_zeros(rows).index_add_(0, row, gradients.abs().sum(1)) * (tolerance / (2 * softmaxes))
    # A histogram of each row's visits does the work of a sort.
    bins = _BINS_AN_OCTAVE * _OCTAVES
    slot = row * bins + (visits.log2() * _BINS_AN_OCTAVE + bins).clamp_(0, bins - 1).long()
    up_to_slot = visits.new_zeros(rows * bins).index_add_(0, slot, visits).view(rows, bins).cumsum(1)
    return torch.gt(up_to_slot, budget[:, None]).flatten()[slot].nonzero()[:, 0]
