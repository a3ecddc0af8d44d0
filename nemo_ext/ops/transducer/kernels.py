"""What each backend of the transducer provides: the passes between the matrix products, and the lattice's walk."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nemo_ext.ops.transducer.grid import Grid
from nemo_ext.ops.transducer.settings import HiddenLayer

# A cell's summary is all that the lattice needs of its logits: blank's, its label's, and the log-sum-exp of the other
# tokens'. TDT's duration logits follow.
BLANK, NEXT_LABEL, OTHERS, DURATIONS = range(4)


class Variant(NamedTuple):
    activation: int
    dtype: torch.dtype


class Kernels(Protocol):
    """`cells` is a slice of `Grid.cells`. The first `classes` columns of `logits` are the tokens' and blank's."""

    def fill_hidden(
        self, hidden: Tensor, encoded: Tensor, predicted: Tensor, cells: Tensor, layer: HiddenLayer
    ) -> None:
        """Write each cell's input to the output layer."""

    def summarize(self, summaries: Tensor, logits: Tensor, cells: Tensor, classes: int, blank: int) -> None:
        """Write the first three columns of `summaries`. It may overwrite the tokens' logits."""

    def walk(self, weights: Tensor, steps: Tensor, seeds: Tensor, grid: Grid) -> Tensor:
        """The forward and backward variables, `[2, cells]`, as float64 logarithms.

        Args:
            weights: of the arcs that leave each cell, `[cells, 2, slots]`; blank's, then the label's.
            steps: the frames that each arc advances, `[batch, 2, slots]`. A blank that advances none is no arc.
            seeds: what each variable holds before any arc is added, `[2, cells]`.
        """

    def spread_gradients(
        self, logits: Tensor, gradients: Tensor, others: Tensor, cells: Tensor, classes: int, blank: int
    ) -> None:
        """Overwrite the tokens' logits with their gradients, given the summaries' gradients and column `OTHERS`."""

    def add_input_gradients(
        self,
        sums: tuple[Tensor, Tensor],
        hidden_gradient: Tensor,
        encoded: Tensor,
        predicted: Tensor,
        cells: Tensor,
        layer: HiddenLayer,
    ) -> None:
        """Carry `hidden_gradient` back through the layer, into the `sums` for `encoded` and for `predicted`."""


def load(backend: str) -> Kernels:
    if backend == "numba":
        from nemo_ext.ops.transducer import cpu

        return cpu
    from nemo_ext.ops.transducer import cuda

    return cuda
