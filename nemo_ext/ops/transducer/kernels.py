"""What each backend of the transducer provides: the passes between the matrix products, and the lattice."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nemo_ext.ops.transducer.grid import Coordinates, Grid
from nemo_ext.ops.transducer.settings import HiddenLayer, LossSettings

# A cell's summary is all that the lattice needs of its logits: blank's, its label's, and the log-sum-exp of the other
# tokens'. TDT's duration logits follow.
BLANK, NEXT_LABEL, OTHERS, DURATIONS = range(4)


class Variant(NamedTuple):
    activation: int
    dtype: torch.dtype


class Alignments(Protocol):
    """The sum over each row's alignments, in float64."""

    log_likelihoods: Tensor

    def gradients(self) -> tuple[Tensor, Tensor]:
        """The gradient of each row's loss for its summaries, and how much of the alignments visits each cell.

        Both are zero in a row whose loss is not finite.
        """


class Kernels(Protocol):
    """`cells` is a slice of `Grid.cells`. The first `classes` columns of `logits` are the tokens' and blank's."""

    def fill_hidden(
        self, hidden: Tensor, encoded: Tensor, predicted: Tensor, cells: Tensor, layer: HiddenLayer
    ) -> None:
        """Write each cell's input to the output layer."""

    def summarize(self, summaries: Tensor, logits: Tensor, cells: Tensor, classes: int, blank: int) -> None:
        """Write the first three columns of `summaries`. It may overwrite the tokens' logits."""

    def lattice(
        self,
        summaries: Tensor,
        grid: Grid,
        coordinates: Coordinates,
        settings: LossSettings,
        ignores_durations: Sequence[bool],
    ) -> Alignments:
        """`summaries` is `[cells, 3 + durations]`. `ignores_durations` says which rows take RNN-T's arcs."""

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
