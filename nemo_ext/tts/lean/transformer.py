"""Running the weights of NeMo's small causal transformer, as the local transformer and the character encoder build it.

NeMo multiplies by the padding mask six times a layer, and its cache spares the attention but not the feed-forward
layers. Under a causal mask, padding on the right reaches no valid position, so this needs no mask at all.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear


class CausalPass:
    """One pass over a batch of sequences, whose positions may come all at once or a few at each call."""

    def __init__(self, transformer: Any) -> None:
        self._transformer = transformer
        self._matrices = [(_matrix(layer.pos_ff.proj), _matrix(layer.pos_ff.o_net)) for layer in transformer.layers]
        self._past: dict[int, tuple[Tensor, Tensor]] = {}  # A layer's keys and values, [rows, heads, positions, size].
        self._seen = 0

    def __call__(self, inputs: Tensor) -> Tensor:
        """The outputs for the next `inputs`. Both are `[rows, positions, width]`."""
        first, self._seen = self._seen, self._seen + inputs.shape[1]
        positions = torch.arange(self._seen, device=inputs.device)
        in_future = positions > positions[first:, None]
        hidden = inputs + self._transformer.position_embeddings(positions[first:])
        for index, layer in enumerate(self._transformer.layers):
            hidden = hidden + self._attended(index, layer.self_attention, layer.norm_self(hidden), in_future)
            widen, narrow = self._matrices[index]
            hidden = hidden + linear(layer.pos_ff.non_linearity(linear(layer.norm_pos_ff(hidden), widen)), narrow)
        return hidden

    def _attended(self, index: int, attention: Any, inputs: Tensor, in_future: Tensor) -> Tensor:
        projected = attention.qkv_net(inputs).unflatten(2, (3, attention.n_heads, -1))
        queries, keys, values = (part.transpose(1, 2) for part in projected.unbind(dim=2))
        if index in self._past:
            keys, values = (torch.cat(pair, dim=2) for pair in zip(self._past[index], (keys, values), strict=True))
        self._past[index] = keys, values
        # Not a fused kernel: their tiles are far longer than these few positions.
        scores = (queries @ keys.mT).mul_(attention.scale).masked_fill_(in_future, -torch.inf)
        return attention.o_net((scores.softmax(dim=-1) @ values).transpose(1, 2).flatten(2))


def _matrix(layer: Any) -> Tensor:
    """The weight of a convolution whose kernel is one. Cast here, because autocast would cast a view at every call."""
    weight, device = layer.conv.weight.squeeze(2), layer.conv.weight.device.type
    return weight.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else weight
