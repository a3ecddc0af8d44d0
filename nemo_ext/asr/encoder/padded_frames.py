"""Stock's padded frames, for callers that may read them.

In stock, a padded frame attends to nothing and enters the depthwise convolution as zero. So only the first few of a
row, its *tail*, depend on that row. The rest are the same in every row, and are computed once, in the shortest.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nemo_ext.ops.packed.function import Saved, Tensors
from nemo_ext.ops.packed.layer import Backward, Layer, Middle
from nemo_ext.ops.packed.layout import Layout, runs, starts_of, upload
from nemo_ext.ops.packed.reference import Kernels

_CLOSED_GATE = -1e4  # Its sigmoid is 0 in every dtype, so GLU passes neither a value nor a gradient.


@dataclass(frozen=True)
class PaddedLayout(Layout):
    """Each row is followed by the padded frames that are computed for it. Attention treats those as another row.

    Attributes:
        whole_rows: the same frames for the convolution, with each row and its padded frames as one.
        real, padded: the indices of the two kinds of frame.
        sources: for each of stock's `batch * padded_length` frames, the packed frame that holds its value.
    """

    whole_rows: Layout
    real: Tensor
    padded: Tensor
    sources: Tensor

    @classmethod
    def extending(cls, layout: Layout, tail: int, varies_with_time: bool) -> Layout:
        """Add each row's `tail`. Later padded frames are all equal, unless dropout or absolute positions vary them."""
        lengths, time, shortest = layout.lengths, layout.padded_length, int(layout.lengths.argmin())
        if lengths[shortest] == time:
            return layout
        whole = np.minimum(lengths + tail, time)
        whole[shortest] = time if varies_with_time else min(whole[shortest] + 1, time)
        parts, starts, times = np.stack([lengths, whole - lengths], 1).ravel(), starts_of(whole), np.arange(time)
        is_computed = times < whole[:, None]
        shared = starts[shortest] + times.clip(max=whole[shortest] - 1)
        tables = {
            "starts": np.append(0, parts.cumsum()),
            "rows": np.repeat(np.arange(len(parts)), parts),
            "places": np.flatnonzero(is_computed),
            "padding_places": np.flatnonzero(~is_computed),
            "real": runs(starts, lengths),
            "padded": runs(starts + lengths, whole - lengths),
            "sources": np.where(is_computed, starts[:, None] + times, shared).ravel(),
        }
        whole_starts, whole_rows, *uploaded = upload(
            [tables["starts"][::2], tables["rows"] // 2, *tables.values()], layout.starts.device
        )
        fields = {field.name: getattr(layout, field.name) for field in dataclasses.fields(Layout) if field.init}
        fields |= dict(zip(tables, uploaded, strict=True)) | {"lengths": parts}
        places = {name: fields[name] for name in ("places", "padding_places")}
        rows = dataclasses.replace(layout, lengths=whole, starts=whole_starts, rows=whole_rows, **places)
        return cls(**fields, whole_rows=rows)

    def with_padded_frames(self, x: Tensor, value: Tensor) -> Tensor:
        """The real frames `x`, and padded ones that all have one `value`."""
        return value.expand(self.frames, -1).index_put((self.real,), x)

    def masking(self, layer: Layer) -> Layer:
        """`layer` with stock's two masks: on attention's output, and on the convolution's input."""
        first, attention, convolution, last = layer.branches
        middle = dataclasses.replace(convolution.middle, layout=self.whole_rows)  # type: ignore[type-var]
        attention = attention._replace(middle=_ZeroOutput(attention.middle.name, attention.middle, self.padded))
        convolution = convolution._replace(middle=_ZeroInput(middle.name, middle, self.padded))
        return dataclasses.replace(layer, branches=[first, attention, convolution, last])

    def pad(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.sources).unflatten(0, (-1, self.padded_length))


class _ZeroOutput(NamedTuple):
    name: str
    middle: Middle
    padded: Tensor

    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, saved: Saved | None) -> Tensor:
        return self.middle.forward(kernels, x, weights, saved).index_fill_(0, self.padded, 0)

    def backward(
        self, backward: Backward, grad: Tensor, saved: Saved
    ) -> tuple[Tensor | Callable[[], Tensor], Tensor | None]:
        return self.middle.backward(backward, grad.index_fill_(0, self.padded, 0), saved)


class _ZeroInput(NamedTuple):
    name: str
    middle: Middle
    padded: Tensor

    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, saved: Saved | None) -> Tensor:
        return self.middle.forward(kernels, x.index_fill_(0, self.padded, _CLOSED_GATE), weights, saved)

    def backward(
        self, backward: Backward, grad: Tensor, saved: Saved
    ) -> tuple[Tensor | Callable[[], Tensor], Tensor | None]:
        return self.middle.backward(backward, grad, saved)
