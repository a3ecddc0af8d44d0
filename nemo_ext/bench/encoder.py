"""The encoder benchmark's model, batches and steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from nemo.collections.asr.modules import ConformerEncoder
from torch import Tensor

from nemo_ext.asr.encoder import PackedConformerEncoder

# The encoder of NeMo's fast-conformer recipes.
FAST_CONFORMER_LARGE: dict[str, Any] = {
    "feat_in": 128,
    "d_model": 512,
    "n_heads": 8,
    "subsampling": "dw_striding",
    "subsampling_factor": 8,
    "subsampling_conv_channels": 256,
    "conv_kernel_size": 9,
    "dropout": 0.1,
    "dropout_pre_encoder": 0.1,
    "dropout_emb": 0.0,
    "dropout_att": 0.1,
}
SECONDS = {"ragged": (14.1, 3.2, 6.0, 4.4, 9.1, 2.5, 5.3, 7.4), "full": (12.0,) * 4}
GPU_ROWS = 32
_FRAMES_PER_SECOND = 100


class Batch(NamedTuple):
    features: Tensor
    lengths: Tensor


def noise_batch(seconds: Sequence[float], device: torch.device) -> Batch:
    lengths = [round(each * _FRAMES_PER_SECOND) for each in seconds]
    features = torch.randn(len(lengths), FAST_CONFORMER_LARGE["feat_in"], max(lengths), device=device)
    return Batch(features, torch.tensor(lengths, device=device))


def durations(name: str, *, on_gpu: bool) -> tuple[float, ...]:
    """A GPU gets the same rows, repeated to fill a batch of `GPU_ROWS`."""
    return SECONDS[name] * (GPU_ROWS // len(SECONDS[name]) if on_gpu else 1)


def stock_encoder(layers: int, device: torch.device) -> ConformerEncoder:
    torch.manual_seed(0)
    return ConformerEncoder(n_layers=layers, **FAST_CONFORMER_LARGE).to(device)


def with_sdpa(stock: ConformerEncoder) -> ConformerEncoder:
    """Stock with `use_pytorch_sdpa: true`, on the memory of `stock`'s weights."""
    peer = ConformerEncoder(n_layers=stock.n_layers, use_pytorch_sdpa=True, **FAST_CONFORMER_LARGE)
    peer.load_state_dict(stock.state_dict(), assign=True)
    return peer.to(next(stock.parameters()).device)


def packed(stock: ConformerEncoder, backend: str = "", *, recompute: bool = False) -> PackedConformerEncoder:
    # By name on a CPU, so that a kernel that fails is an error and not a quiet run of the fallback.
    backend = backend or ("numba" if next(stock.parameters()).is_cpu else "torch")
    return PackedConformerEncoder.replacing(stock, {"backend": backend, "recompute": recompute})


def forward(encoder: ConformerEncoder, batch: Batch) -> Tensor:
    """In float32 on a CPU, and under bfloat16 autocast on a GPU."""
    with torch.autocast("cuda", torch.bfloat16, enabled=batch.features.is_cuda):
        return encoder(audio_signal=batch.features, length=batch.lengths)[0]


def backward(encoder: ConformerEncoder, encoded: Tensor) -> None:
    # Neither a sum nor a sum of squares will do: after a layer norm their gradients all but vanish.
    encoded.backward(torch.arange(encoded.numel(), device=encoded.device).sin().view(encoded.shape).to(encoded.dtype))
    encoder.zero_grad()


def train_step(encoder: ConformerEncoder, batch: Batch) -> None:
    backward(encoder, forward(encoder.train(), batch))


def infer(encoder: ConformerEncoder, batch: Batch) -> None:
    with torch.inference_mode():
        forward(encoder.eval(), batch)
