"""What each backend provides: the work between the matrix products."""

from typing import NamedTuple, Protocol

from torch import Tensor

from nemo_ext.ops.packed.groups import Rows
from nemo_ext.ops.packed.layout import Spacing

# Swish and its slope are both exactly 0 here, in every dtype. A cell that dropout removes needs no other record.
DROPPED = -10_000.0


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Relative(NamedTuple):
    """The terms of relative attention.

    Attributes:
        positions: projected, `[2 * longest - 1, width]`, from the furthest key behind to the furthest ahead.
        biases: `[2, heads, head width]`: the paper's v, for positions, then its u, for content.
    """

    positions: Tensor
    biases: Tensor


class Kernels(Protocol):
    """The last three are differentiable.

    The others are steps of hand-written passes. Their dropout does not rescale: callers fold that into a factor.
    """

    def draw(self, like: Tensor, rate: float) -> Tensor:
        """A record of which cells dropout keeps, that only these kernels can read."""

    def drop(self, x: Tensor, record: Tensor, rate: float, factor: float) -> Tensor:
        """`factor * x` in the kept cells, and 0 in the others."""

    def add_dropped(self, residual: Tensor, x: Tensor, record: Tensor, rate: float, factor: float) -> Tensor:
        """`residual + drop(x)`. It may overwrite `x`."""

    def swish(self, x: Tensor, rate: float) -> Tensor:
        """Swish, then dropout, which overwrites the cells of `x` that it removes with `DROPPED`."""

    def swish_backward(self, x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The result of `swish` again, and the gradient of `x`. It may overwrite `gradient`."""

    def attend(self, qkv: Tensor, relative: Relative | None, rows: Rows, dropout: float) -> Tensor:
        """Queries, keys and values side by side, `[frames, 3 * width]`, to the context, `[frames, width]`."""

    def gated_depthwise(self, x: Tensor, convolution: Affine, spacing: Spacing) -> Tensor:
        """GLU, then a depthwise convolution within each row: `[frames, 2 * width]` to `[outputs, width]`."""

    def stem(self, x: Tensor, first: Affine, second: Affine, gaps: Tensor, padding: int) -> Tensor:
        """Two 3 x 3 convolutions of stride 2 around a ReLU, whose result is never kept.

        Args:
            x: `[time, mels]`, and the result is `[time / 4, bands, channels]`.
            gaps: the times after the first convolution that lie between rows, and must be zero.
            padding: before each axis. After it there is always 1.
        """


def kept_scale(rate: float) -> float:
    """What dropout multiplies the cells that it keeps by."""
    return 1 / (1 - rate) if rate < 1 else 0.0


def load(backend: str) -> Kernels:
    if backend == "numba":
        from nemo_ext.ops.packed import cpu

        return cpu
    from nemo_ext.ops.packed import reference

    return reference
