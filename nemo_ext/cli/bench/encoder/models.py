"""The encoder benchmark's models, batches and steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from nemo.collections.asr.modules import ConformerEncoder
from nemo.collections.asr.modules.conformer_encoder import ConformerEncoderAdapter
from nemo.collections.common.parts.adapter_modules import LinearAdapterConfig
from omegaconf import OmegaConf
from torch import Tensor

from nemo_ext.asr.encoder import PackedConformerEncoder
from nemo_ext.ops.backend import NATIVE_BACKENDS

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


class Model(NamedTuple):
    """`adapters` is `linear` or `lora`. If it is set, all other weights are frozen."""

    options: dict[str, Any]
    layers: int
    adapters: str | None = None


MODELS = {
    "large": Model(FAST_CONFORMER_LARGE, 17),
    "0.6b": Model(FAST_CONFORMER_LARGE | {"d_model": 1024, "use_bias": False, "xscaling": False}, 24),  # Parakeet's
    "large-adapters": Model(FAST_CONFORMER_LARGE, 17, "linear"),
    "large-lora": Model(FAST_CONFORMER_LARGE, 17, "lora"),
}
SECONDS: dict[str, Sequence[float]] = {"ragged": (14.1, 3.2, 6.0, 4.4, 9.1, 2.5, 5.3, 7.4), "full": (12.0,) * 4}
_FRAMES_PER_SECOND = 100


def _gpu_batches() -> dict[str, Sequence[float]]:
    """Ragged rows have a median of 7 s and at most 20 s, as an unbucketed loader gives them."""
    generator = np.random.default_rng(0)
    ragged = {f"{rows} ragged": generator.lognormal(np.log(7), 0.6, rows).clip(1, 20).tolist() for rows in (16, 64)}
    return ragged | {"600 s bucket": generator.uniform(11, 13, 50).tolist()}


GPU_SECONDS = _gpu_batches()


class Batch(NamedTuple):
    features: Tensor
    lengths: Tensor


def frames_of(seconds: Sequence[float]) -> list[int]:
    return [round(each * _FRAMES_PER_SECOND) for each in seconds]


def noise_batch(seconds: Sequence[float], device: torch.device) -> Batch:
    lengths = frames_of(seconds)
    features = torch.randn(len(lengths), FAST_CONFORMER_LARGE["feat_in"], max(lengths), device=device)
    return Batch(features, torch.tensor(lengths, device=device))


def stock_encoder(model: str, layers: int, device: torch.device, **options: Any) -> ConformerEncoder:
    kind = ConformerEncoderAdapter if MODELS[model].adapters == "linear" else ConformerEncoder
    return _build(kind, MODELS[model], n_layers=layers, **options).to(device)


def packed_encoder(model: str, layers: int, device: torch.device, **options: Any) -> PackedConformerEncoder:
    """With the weights of `stock_encoder`."""
    # The backend is named, so that a failing kernel raises instead of falling back.
    options = {"backend": NATIVE_BACKENDS[device.type]} | options
    return _build(PackedConformerEncoder, MODELS[model], n_layers=layers, **options).to(device)


def _build(kind: type, model: Model, **options: Any) -> Any:
    torch.manual_seed(0)
    encoder = kind(**model.options | options).requires_grad_(model.adapters is None)
    if model.adapters == "linear":
        encoder.add_adapter("adapter", OmegaConf.structured(LinearAdapterConfig(encoder.d_model, dim=32)))
    elif model.adapters == "lora":
        from peft import LoraConfig, inject_adapter_in_model

        attention = ["linear_q", "linear_k", "linear_v", "linear_out"]
        inject_adapter_in_model(LoraConfig(r=16, target_modules=attention), encoder)
    return encoder


def forward(encoder: ConformerEncoder, batch: Batch) -> Tensor:
    """In float32 on a CPU, and under bfloat16 autocast on a GPU."""
    with torch.autocast("cuda", torch.bfloat16, enabled=batch.features.is_cuda):
        return encoder(audio_signal=batch.features, length=batch.lengths)[0]


def backward(encoder: ConformerEncoder, encoded: Tensor) -> None:
    # After a layer norm the gradient of a sum, or of a sum of squares, all but vanishes. So we pass a sine.
    encoded.backward(torch.arange(encoded.numel(), device=encoded.device).sin().view(encoded.shape).to(encoded.dtype))
    encoder.zero_grad()


def train_step(encoder: ConformerEncoder, batch: Batch) -> None:
    backward(encoder, forward(encoder.train(), batch))


def infer(encoder: ConformerEncoder, batch: Batch) -> None:
    with torch.inference_mode():
        forward(encoder.eval(), batch)
