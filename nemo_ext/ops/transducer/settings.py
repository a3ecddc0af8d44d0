"""What defines a joint's hidden layer and a transducer's loss."""

import math
from typing import NamedTuple

from nemo_ext.ops.dropout import BITS

RELU, SIGMOID, TANH = range(3)


class HiddenLayer(NamedTuple):
    """What lies between the sum of the two projections and the output layer."""

    activation: int = RELU
    dropout: float = 0.0

    @property
    def threshold(self) -> int:
        """A unit is dropped if its `BITS` random bits are a smaller number."""
        return round(self.dropout * 2**BITS)

    @property
    def keep_scale(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


class Clamp(NamedTuple):
    """A limit on the gradient of each token's logit.

    Attributes:
        after_scaling: limit the gradient of the caller's objective, not that of each row's own loss.
        through_log_softmax: limit the gradient of log-probabilities, which is then carried back to the logits.
    """

    limit: float
    after_scaling: bool = False
    through_log_softmax: bool = False


class Floors(NamedTuple):
    """Log-probabilities that a TDT lattice adds to its forward variables, so that no loss is infinite."""

    first_frame: float = -math.inf
    first_position: float = -math.inf
    inside: float = -math.inf
    end: float = -math.inf


class LossSettings(NamedTuple):
    """RNN-T (Graves, 2012), or with `durations` TDT (Xu et al., 2023), whose logits follow the tokens'.

    Attributes:
        sigma: subtracted from each token's log-probability in TDT.
        fastemit: λ of Yu et al. (2021). The gradient through each label's arcs is 1 + λ times as large.
        reported_scale: multiplies the loss, and not its gradient.
        tolerance: the share of each row's gradient that the backward pass may skip.
    """

    blank: int
    durations: tuple[int, ...] = ()
    sigma: float = 0.0
    fastemit: float = 0.0
    reported_scale: float = 1.0
    clamp: Clamp | None = None
    floors: Floors = Floors()
    tolerance: float = 1e-7
