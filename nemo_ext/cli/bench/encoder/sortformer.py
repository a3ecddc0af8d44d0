"""Sortformer's training step, in float32 and at the sizes of NeMo's recipe, with stock's encoder and with ours."""

import warnings
from collections.abc import Sequence
from functools import partial

import torch
from nemo.collections.asr.models import SortformerEncLabelModel
from omegaconf import OmegaConf
from torch import Tensor

from nemo_ext.cli.bench.encoder.models import FAST_CONFORMER_LARGE, SECONDS
from nemo_ext.cli.measuring.memory import summarize_bytes
from nemo_ext.cli.measuring.report import Row
from nemo_ext.cli.measuring.tally import bytes_kept
from nemo_ext.cli.measuring.timing import compare
from nemo_ext.switch.accelerate import accelerate

SENTENCE = (
    "Sortformer's step takes {seconds:s} s, {speed_up[ours]:×} as fast, and keeps {kept_bytes:MiB} MiB "
    "({kept_share[ours]:.2f}). Layers in each encoder: {layers}; rounds: {rounds}."
)
_MODULES = "nemo.collections.asr.modules."
_SAMPLE_RATE, _SAMPLES_PER_FRAME, _SPEAKERS, _HEAD_WIDTH = 16_000, 1280, 4, 192


def measure(layers: int, rounds: int, device: torch.device) -> Row:
    models = {"stock": _build(layers, device), "ours": accelerate(_build(layers, device), modules="encoder")}
    batch = _noise_batch(SECONDS["ragged"], device)
    steps = {name: partial(_step, model, model.setup_optimization()[0], batch) for name, model in models.items()}
    timings = compare(steps, device, rounds=rounds, warmup=1)
    kept = {name: bytes_kept(partial(_loss, model, batch)) for name, model in models.items()}
    return {"layers": layers, "rounds": rounds} | timings | summarize_bytes("kept", kept)


def _build(layers: int, device: torch.device) -> SortformerEncLabelModel:
    widths = {"fc_d_model": FAST_CONFORMER_LARGE["d_model"], "tf_d_model": _HEAD_WIDTH}
    dropouts = dict.fromkeys(("attn_score_dropout", "attn_layer_dropout", "ffn_dropout"), 0.5)
    config = {
        "sample_rate": _SAMPLE_RATE,
        "max_num_of_spks": _SPEAKERS,
        "model_defaults": widths,
        "preprocessor": {
            "_target_": _MODULES + "AudioToMelSpectrogramPreprocessor",
            **{"sample_rate": _SAMPLE_RATE, "window_size": 0.025, "window_stride": 0.01, "features": 80},
        },
        "encoder": FAST_CONFORMER_LARGE
        | {"_target_": _MODULES + "ConformerEncoder", "feat_in": 80, "n_layers": layers},
        "sortformer_modules": {
            "_target_": _MODULES + "sortformer_modules.SortformerModules",
            **{"num_spks": _SPEAKERS, "dropout_rate": 0.5, **widths},
        },
        "transformer_encoder": {
            "_target_": _MODULES + "transformer.transformer_encoders.TransformerEncoder",
            **{"num_layers": layers, "hidden_size": _HEAD_WIDTH, "inner_size": 4 * _HEAD_WIDTH},
            **{"num_attention_heads": 8, **dropouts},
        },
        "loss": {"_target_": "nemo.collections.asr.losses.bce_loss.BCELoss", "weight": None, "reduction": "mean"},
        "optim": {"name": "adamw", "lr": 1e-4},
    }
    torch.manual_seed(0)
    return SortformerEncLabelModel(OmegaConf.create(config)).to(device).train()


def _noise_batch(seconds: Sequence[float], device: torch.device) -> list[Tensor]:
    samples = torch.tensor([round(each * _SAMPLE_RATE) for each in seconds])
    frames = (samples / _SAMPLES_PER_FRAME).ceil().long()
    audio = torch.randn(len(samples), int(samples.max()))
    speaking = (torch.rand(len(samples), int(frames.max()), _SPEAKERS) < 0.3).float()
    return [each.to(device) for each in (audio, samples, speaking, frames)]


def _loss(model: SortformerEncLabelModel, batch: list[Tensor]) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are trying to `self.log")  # It has no Trainer.
        return model.training_step(batch, 0)["loss"]


def _step(model: SortformerEncLabelModel, optimizer: torch.optim.Optimizer, batch: list[Tensor]) -> None:
    _loss(model, batch).backward()
    optimizer.step()
    optimizer.zero_grad()
