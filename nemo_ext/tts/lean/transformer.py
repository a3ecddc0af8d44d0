"""Running the weights of NeMo's small causal transformer, as the local transformer and the character encoder build it.

NeMo multiplies by the padding mask six times a layer, and its cache spares the attention but not the feed-forward
layers. Under a causal mask, padding on the right reaches no valid position, so this needs no mask at all.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

_Past = dict[int, tuple[Tensor, Tensor]]  # Each layer's keys and values, [rows, heads, positions, size].


class CausalPass:
    """One pass over a batch of sequences, whose positions may come all at once or a few at each call."""

    def __init__(self, transformer: Any) -> None:
        self._transformer = transformer
        self._matrices = [(_matrix(layer.pos_ff.proj), _matrix(layer.pos_ff.o_net)) for layer in transformer.layers]
        self._past: _Past = {}
        self._seen = 0

    def __call__(self, inputs: Tensor, recomputed_layers: int = 0) -> Tensor:
        """The outputs for the next `inputs`. Both are `[rows, positions, width]`.

        The first `recomputed_layers` run again in the backward pass. That needs all positions in one call.
        """
        first, self._seen = self._seen, self._seen + inputs.shape[1]
        positions = torch.arange(self._seen, device=inputs.device)
        in_future = positions > positions[first:, None]
        hidden = inputs + self._transformer.position_embeddings(positions[first:])
        for index in range(len(self._matrices)):
            if index < recomputed_layers:
                hidden = checkpoint(self._layer, index, hidden, in_future, None, use_reentrant=False)
            else:
                hidden = self._layer(index, hidden, in_future, self._past)
        return hidden

    def _layer(self, index: int, hidden: Tensor, in_future: Tensor, past: _Past | None) -> Tensor:
        layer, (widen, narrow) = self._transformer.layers[index], self._matrices[index]
        hidden = hidden + self._attended(index, layer.norm_self(hidden), in_future, past)
        return hidden + linear(layer.pos_ff.non_linearity(linear(layer.norm_pos_ff(hidden), widen)), narrow)

    def _attended(self, index: int, inputs: Tensor, in_future: Tensor, past: _Past | None) -> Tensor:
        attention = self._transformer.layers[index].self_attention
        projected = attention.qkv_net(inputs).unflatten(2, (3, attention.n_heads, -1))
        queries, keys, values = (part.transpose(1, 2) for part in projected.unbind(dim=2))
        if past is not None:
            if index in past:
                keys, values = (torch.cat(pair, dim=2) for pair in zip(past[index], (keys, values), strict=True))
            past[index] = keys, values
        # Not a fused kernel: their tiles are far longer than these few positions.
        scores = (queries @ keys.mT).mul_(attention.scale).masked_fill_(in_future, -torch.inf)
        return attention.o_net((scores.softmax(dim=-1) @ values).transpose(1, 2).flatten(2))


def _matrix(layer: Any) -> Tensor:
    """The weight of a convolution whose kernel is one. Cast here, because autocast would cast a view at every call."""
    weight, device = layer.conv.weight.squeeze(2), layer.conv.weight.device.type
    return weight.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else weight
