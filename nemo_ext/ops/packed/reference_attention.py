"""The definition of attention on packed frames: some queries of one row at a time, with the keys that they can see."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from nemo_ext.ops.packed.layout import Layout
from nemo_ext.ops.packed.operands import Dropout, Relative, widened

_QUERIES = 256


def attention_tiles(
    qkv: Tensor, relative: Relative | None, layout: Layout, heads: int, dropout: Dropout
) -> Iterator["AttentionTile"]:
    """In the order of the frames. An empty row has an empty tile, so that every weight gets its gradient."""
    for start, end in pairwise(layout.host_starts):
        for first in range(start, max(end, start + 1), _QUERIES):
            queries = slice(first, min(first + _QUERIES, end))
            keys = slice(max(first - layout.centre, start), min(queries.stop + layout.ahead, end))
            yield AttentionTile(qkv, relative, layout, heads, dropout, start, queries, keys)


class AttentionTile:
    """The frames `queries` and `keys` of the row that begins at `start`. Its tensors are `[heads, frames, ...]`."""

    def __init__(
        self,
        qkv: Tensor,
        relative: Relative | None,
        layout: Layout,
        heads: int,
        dropout: Dropout,
        start: int,
        queries: slice,
        keys: slice,
    ) -> None:
        self.layout, self.heads, self.dropout, self.start = layout, heads, dropout, start
        self.frames, self.is_relative = (queries, keys, keys), relative is not None
        self.queries, self.keys, self.values = map(widened, self._parts(qkv))
        self.scale = self.keys.shape[2] ** -0.5
        self.query_times = torch.arange(queries.start - start, queries.stop - start, device=qkv.device)[:, None]
        self.key_times = torch.arange(keys.start - start, keys.stop - start, device=qkv.device)
        if relative is not None:
            self.position_queries = self.queries + relative.position_bias[:, None]
            self.queries = self.queries + relative.content_bias[:, None]
            self.positions = self._by_head(widened(relative.positions))

    def context(self) -> Tensor:
        return ((self._weights() * self._dropout_factors()) @ self.values).transpose(0, 1).flatten(1)

    def add_gradients(self, grad_context: Tensor, grad_qkv: Tensor, grad_relative: Sequence[Tensor]) -> None:
        grad = self._by_head(widened(grad_context[self.frames[0]]))
        weights, factors = self._weights(), self._dropout_factors()
        grad_weights = grad @ self.values.mT * factors
        grad_scores = weights * (grad_weights - (weights * grad_weights).sum(2, keepdim=True)) * self.scale
        grad_queries, grad_keys, grad_values = self._parts(grad_qkv)
        through_keys = grad_scores @ self.keys
        grad_queries += through_keys
        grad_keys += grad_scores.mT @ self.queries
        grad_values += (weights * factors).mT @ grad
        if self.is_relative:
            by_offset = grad.new_zeros(*grad.shape[:2], self.layout.offsets).scatter_add_(
                2, self._offsets(), grad_scores
            )
            through_positions = by_offset @ self.positions
            grad_positions, grad_content_bias, grad_position_bias = grad_relative
            grad_queries += through_positions
            self._by_head(grad_positions).add_(by_offset.mT @ self.position_queries)
            grad_content_bias += through_keys.sum(1)
            grad_position_bias += through_positions.sum(1)

    def _parts(self, qkv: Tensor) -> list[Tensor]:
        return [self._by_head(qkv[frames].chunk(3, 1)[part]) for part, frames in enumerate(self.frames)]

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.heads, -1)).transpose(0, 1)

    def _weights(self) -> Tensor:
        scores = self.queries @ self.keys.mT
        if self.is_relative:
            scores = scores + (self.position_queries @ self.positions.mT).gather(2, self._offsets())
        left, right, chunk = self.layout.window
        from_chunk = self.key_times - self.query_times // chunk * chunk
        is_hidden = (from_chunk < -left) | (from_chunk >= chunk + right)
        return (scores * self.scale).masked_fill(is_hidden, -1e30).softmax(2).masked_fill(is_hidden, 0)

    def _offsets(self) -> Tensor:
        offsets = (self.layout.centre + self.key_times - self.query_times).clamp(0, self.layout.offsets - 1)
        return offsets.expand(self.heads, -1, -1)

    def _dropout_factors(self) -> Tensor | float:
        if self.dropout.seeds is None:
            return 1.0
        heads = torch.arange(self.heads, device=self.keys.device)[:, None]
        lines = (self.start + self.query_times.T) * self.heads + heads
        return self.dropout.survivors(lines, self.key_times).to(self.keys.dtype) * self.dropout.scale
