"""The encoder's training step in bfloat16 on a modelled H100, stock's against the Triton backend's."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from nemo.collections.asr.modules import ConformerEncoder
from torch import Tensor

from nemo_ext.cli.bench.encoder import models
from nemo_ext.cli.measuring import gpu_model
from nemo_ext.cli.measuring.gpu_model import Costs
from nemo_ext.cli.measuring.report import Row

COLUMNS = {
    "Batch": "{batch}",
    **gpu_model.COLUMNS,
    "Kept, GiB": "{stock[bytes_kept]:GiB} → {ours[bytes_kept]:GiB}",
    "Attention, GFLOP": "{attention_flops:giga}",
}
_TINY = {"feat_in": 8, "d_model": 16, "n_heads": 1, "subsampling_conv_channels": 16}
# Products of frames × frames × width: 2 in the forward kernel, 5 in the queries' backward kernel and 4 in the keys'.
_ATTENTION_PRODUCTS = 11


def every_batch(model: str, layers: int, rounds: int) -> Iterator[Row]:
    """Encoders of two and three layers are traced, and their costs are extrapolated to `layers`."""
    host_seconds = _host_seconds(model, layers, rounds)
    two, three = _encoders(model, 2), _encoders(model, 3)
    for batch, seconds in models.GPU_SECONDS.items():
        lengths, costs = models.frames_of(seconds), {}
        for name in two:
            traces = zip(trace_step(two[name], lengths), trace_step(three[name], lengths), strict=True)
            extrapolated = Costs(*(low + (layers - 2) * (high - low) for low, high in traces))
            costs[name] = extrapolated._replace(host_seconds=host_seconds[name])
        scores = sum(math.ceil(length / two["stock"].subsampling_factor) ** 2 for length in lengths)
        attention_flops = layers * _ATTENTION_PRODUCTS * 2 * scores * two["stock"].d_model
        yield {"batch": batch, "attention_flops": attention_flops} | gpu_model.summarize(**costs)


def trace_step(encoder: ConformerEncoder, lengths: Sequence[int]) -> Costs:
    """Its host syncs are reads of the lengths; any other would be an error."""
    gpu_model.warm_up(lambda: encoder(audio_signal=torch.zeros(2, encoder._feat_in, 16), length=torch.tensor([16, 9])))
    with gpu_model.traced() as tally:
        features = torch.empty(len(lengths), encoder._feat_in, max(lengths))
        length = torch.empty(len(lengths), dtype=torch.int64)
        length.tolist = read_lengths = mock.Mock(return_value=list(lengths))  # type: ignore[method-assign]
        before = tally.bytes_alive()
        encoded = _forward(encoder, features, length)
        kept = tally.bytes_alive() - before
        _backward(encoder, encoded)
    return Costs.of(tally)._replace(host_syncs=read_lengths.call_count, bytes_kept=kept)


def _encoders(model: str, layers: int, **options: Any) -> dict[str, ConformerEncoder]:
    which = (model, layers, torch.device("cpu"))
    return {
        "stock": models.stock_encoder(*which, **options),
        "ours": models.packed_encoder(*which, backend="triton", **options),
    }


def _host_seconds(model: str, layers: int, rounds: int) -> dict[str, float]:
    encoders = _encoders(model, layers, **_TINY)
    features, length = torch.randn(4, _TINY["feat_in"], 24), torch.tensor([24, 8, 8, 8])

    def step(encoder: ConformerEncoder) -> None:
        _backward(encoder, _forward(encoder, features, length))

    return gpu_model.host_seconds({name: partial(step, encoder) for name, encoder in encoders.items()}, rounds)


def _forward(encoder: ConformerEncoder, features: Tensor, length: Tensor) -> Tensor:
    with gpu_model.cuda_autocast():
        return encoder(audio_signal=features, length=length)[0]


def _backward(encoder: ConformerEncoder, encoded: Tensor) -> None:
    encoded.backward(torch.empty_like(encoded))
    encoder.zero_grad()
