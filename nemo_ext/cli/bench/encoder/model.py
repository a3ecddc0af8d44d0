"""The encoder's training step in bfloat16 on a modelled H100, stock's against the Triton backend's."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
from nemo.collections.asr.modules import ConformerEncoder
from torch import Tensor

from nemo_ext.cli.bench.encoder.measure import GPU_SECONDS, frames_of, packed_encoder, stock_encoder
from nemo_ext.cli.measuring import gpu_model, report

_CPU = torch.device("cpu")
_TINY = {"feat_in": 8, "d_model": 16, "n_heads": 1, "subsampling_conv_channels": 16}
# Forward has 2 products of a row's frames by its frames by the width, the queries' kernel 5, and the keys' kernel 4.
_ATTENTION_PRODUCTS = 11


class Costs(NamedTuple):
    """`syncs` are reads of the lengths; any other would be an error."""

    seconds: float
    launches: float
    bytes_kept: float
    syncs: float


@dataclass(frozen=True)
class Modelled:
    model: str
    batch: str
    stock: Costs
    ours: Costs
    stock_host_seconds: float
    our_host_seconds: float
    attention_flops: int


def trace_step(encoder: ConformerEncoder, lengths: Sequence[int]) -> Costs:
    gpu_model.warm_up(lambda: encoder(audio_signal=torch.zeros(2, encoder._feat_in, 16), length=torch.tensor([16, 9])))
    with gpu_model.traced() as tally:
        features = torch.empty(len(lengths), encoder._feat_in, max(lengths))
        length = torch.empty(len(lengths), dtype=torch.int64)
        length.tolist = read_lengths = mock.Mock(return_value=list(lengths))  # type: ignore[method-assign]
        before = tally.bytes_alive()
        encoded = _forward(encoder, features, length)
        kept = tally.bytes_alive() - before
        _backward(encoder, encoded)
    return Costs(gpu_model.device_seconds(tally.launches), len(tally.launches), kept, read_lengths.call_count)


def model_every_batch(model: str, layers: int, rounds: int) -> Iterator[Modelled]:
    """Two and three layers are traced, and the difference is carried on to `layers`."""
    host = _host_seconds(model, layers, rounds)
    stock = [stock_encoder(model, depth, _CPU) for depth in (2, 3)]
    ours = [packed_encoder(model, depth, _CPU, backend="triton") for depth in (2, 3)]
    for batch, seconds in GPU_SECONDS.items():
        lengths, costs = frames_of(seconds), []
        for pair in (stock, ours):
            traces = zip(*(trace_step(encoder, lengths) for encoder in pair), strict=True)
            costs.append(Costs(*(low + (layers - 2) * (high - low) for low, high in traces)))
        squares = sum((-(-length // stock[0].subsampling_factor)) ** 2 for length in lengths)
        attention_flops = layers * _ATTENTION_PRODUCTS * 2 * squares * stock[0].d_model
        yield Modelled(model, batch, costs[0], costs[1], host["stock"], host["ours"], attention_flops)


def describe(results: Sequence[Modelled]) -> str:
    header = ("Model", "Batch", "Device ms", "Speed-up", "Host ms", "Launches", "Kept, GiB", "Attention GFLOP")

    def compared(stock: float, ours: float, scale: float = 1, digits: int = 0) -> str:
        return f"{stock * scale:.{digits}f} → {ours * scale:.{digits}f} ({ours / stock:.2f})"

    def cells(each: Modelled) -> tuple[Any, ...]:
        stock, ours = each.stock, each.ours
        return (
            *(each.model, each.batch),
            *(f"{stock.seconds * 1e3:.1f} → {ours.seconds * 1e3:.1f}", f"{stock.seconds / ours.seconds:.2f}×"),
            compared(each.stock_host_seconds, each.our_host_seconds, 1e3),
            compared(stock.launches, ours.launches),
            compared(stock.bytes_kept, ours.bytes_kept, 2**-30, 1),
            f"{each.attention_flops / 1e9:.0f}",
        )

    caption = "Modelled, not measured: an H100 in bfloat16, forward and backward. Stock → ours (of stock's)."
    return f"{caption}\n\n{report.table(header, map(cells, results))}"


def _host_seconds(model: str, layers: int, rounds: int) -> dict[str, float]:
    stock, ours = (
        stock_encoder(model, layers, _CPU, **_TINY),
        packed_encoder(model, layers, _CPU, backend="triton", **_TINY),
    )
    features, length = torch.randn(4, _TINY["feat_in"], 24), torch.tensor([24, 8, 8, 8])

    def step(encoder: ConformerEncoder) -> None:
        _backward(encoder, _forward(encoder, features, length))

    steps = {"stock": functools.partial(step, stock), "ours": functools.partial(step, ours)}
    return gpu_model.host_seconds(steps, rounds)


def _forward(encoder: ConformerEncoder, features: Tensor, length: Tensor) -> Tensor:
    with gpu_model.cuda_autocast():
        return encoder(audio_signal=features, length=length)[0]


def _backward(encoder: ConformerEncoder, encoded: Tensor) -> None:
    encoded.backward(torch.empty_like(encoded))
    encoder.zero_grad()
