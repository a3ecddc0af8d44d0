"""The smallest real NeMo models that EasyMagpieTTS can be built around."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from nemo.collections.asr.models import EncDecCTCModel, EncDecSpeakerLabelModel
from omegaconf import DictConfig, OmegaConf
from torch import Tensor
from transformers import Qwen2Config

from nemo_ext.files import recipe_path
from nemo_ext.tts.stock import AudioCodecModel

SAMPLE_RATE = 16_000
SAMPLES_PER_FRAME = 320
CODEBOOKS = 2
CODEBOOK_SIZE = 100  # Validation samples from the top 80 codes, so a codebook cannot be much smaller.

_CODEC_MODULES = "nemo.collections.tts.modules.audio_codec_modules."
_CODEC_LOSSES = "nemo.collections.tts.losses.audio_codec_loss."
_ASR_MODULES = "nemo.collections.asr.modules."
_FEATURES = 16


def write_models(folder: Path, codec: AudioCodecModel | None = None, *, decoder_layers: int = 1) -> None:
    """Write what `conf/tts/tiny.yaml` looks for under `assets`: a codec, two validation models and a decoder config."""
    folder.mkdir(parents=True, exist_ok=True)
    (tiny_codec() if codec is None else codec).save_to(str(folder / "codec.nemo"))
    _tiny_recognizer().save_to(str(folder / "asr.nemo"))
    _tiny_speaker_model().save_to(str(folder / "speaker.nemo"))
    Qwen2Config(
        vocab_size=8,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=decoder_layers,
        num_attention_heads=2,
        num_key_value_heads=2,
    ).save_pretrained(folder / "decoder")


def tiny_recipe(folder: Path) -> DictConfig:
    """`conf/tts/tiny.yaml`, pointed at `folder`."""
    recipe = OmegaConf.load(recipe_path("tts/tiny.yaml"))
    assert isinstance(recipe, DictConfig)
    recipe.assets = str(folder.resolve())
    return recipe


def random_codes_batch(rows: int = 2, frames: int = 12, seed: int = 0) -> dict[str, Any]:
    """A single-turn batch of cached codes, each row a frame shorter than the one before."""
    generator = torch.Generator().manual_seed(seed)
    batch: dict[str, Any] = {"raw_texts": ["hello there"] * rows}
    for key, shape, limit in (
        ("text", (rows, 6), 26),
        ("context_text_tokens", (rows, 3), 26),
        ("context_audio_codes", (rows, CODEBOOKS, 8), CODEBOOK_SIZE),
    ):
        batch[key] = torch.randint(limit, shape, generator=generator)
        batch[f"{key}_lens"] = torch.full((rows,), shape[-1])
    batch["audio_codes"] = torch.randint(CODEBOOK_SIZE, (rows, CODEBOOKS, frames), generator=generator)
    batch["audio_codes_lens"] = frames - torch.arange(rows)
    return batch


def tiny_codec(
    sounds: Tensor | None = None, *, codebooks: int = CODEBOOKS, levels: Sequence[int] = (10, 10)
) -> AudioCodecModel:
    """A codec with random weights whose codes tell `sounds` (`[count, samples]`, noise by default) apart."""
    blocks = {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [1]}
    config = {
        "sample_rate": SAMPLE_RATE,
        "samples_per_frame": SAMPLES_PER_FRAME,
        "loss_resolutions": [[64, 16, 64]],
        "mel_loss_dims": [8],
        "commit_loss_scale": 0.0,
        "audio_encoder": {
            "_target_": _CODEC_MODULES + "HiFiGANEncoder",
            "down_sample_rates": [4, 8, 10],
            "encoded_dim": len(levels) * codebooks,
            "base_channels": 2,
            "out_kernel_size": 1,
            **blocks,
        },
        "audio_decoder": {
            "_target_": _CODEC_MODULES + "HiFiGANDecoder",
            "up_sample_rates": [10, 8, 4],
            "input_dim": len(levels) * codebooks,
            "base_channels": 32,
            "in_kernel_size": 1,
            **blocks,
        },
        "vector_quantizer": {
            "_target_": _CODEC_MODULES + "GroupFiniteScalarQuantizer",
            "num_groups": codebooks,
            "num_levels_per_group": list(levels),
        },
        "generator_loss": {"_target_": _CODEC_LOSSES + "GeneratorSquaredLoss"},
        "discriminator_loss": {"_target_": _CODEC_LOSSES + "DiscriminatorSquaredLoss"},
    }
    codec = AudioCodecModel(OmegaConf.create(config)).eval()
    _standardize_encoder(codec, 0.1 * torch.randn(4, 16 * SAMPLES_PER_FRAME) if sounds is None else sounds)
    return codec


@torch.no_grad()
def _standardize_encoder(codec: AudioCodecModel, sounds: Tensor) -> None:
    # A random encoder's output barely moves, so every sound would get the same code.
    encoded, _ = codec.encode_audio(audio=sounds, audio_len=torch.full((len(sounds),), sounds.shape[1]))
    deviation, mean = torch.std_mean(encoded, dim=(0, 2))
    last = codec.audio_encoder.post_conv.conv
    last.parametrizations.weight.original0.div_(deviation[:, None, None])
    last.bias.sub_(mean).div_(deviation)


def _asr_config(**rest: object) -> DictConfig:
    block = {"filters": _FEATURES, "repeat": 1, "kernel": [3], "stride": [1], "dilation": [1], "residual": False}
    return OmegaConf.create(
        {
            "sample_rate": SAMPLE_RATE,
            "preprocessor": {"_target_": _ASR_MODULES + "AudioToMelSpectrogramPreprocessor", "features": _FEATURES},
            "encoder": {
                "_target_": _ASR_MODULES + "ConvASREncoder",
                "feat_in": _FEATURES,
                "activation": "relu",
                "jasper": [{**block, "dropout": 0.5}],  # With dropout, leaving eval mode shows in the metrics.
            },
            **rest,
        }
    )


def _tiny_recognizer() -> EncDecCTCModel:
    letters = list(" abcdefghijklmnopqrstuvwxyz'")
    decoder = {
        "_target_": _ASR_MODULES + "ConvASRDecoder",
        "feat_in": _FEATURES,
        "num_classes": len(letters),
        "vocabulary": letters,
    }
    return EncDecCTCModel(_asr_config(labels=letters, decoder=decoder))


def _tiny_speaker_model() -> EncDecSpeakerLabelModel:
    decoder = {
        "_target_": _ASR_MODULES + "SpeakerDecoder",
        "feat_in": _FEATURES,
        "num_classes": 2,
        "pool_mode": "attention",
        "emb_sizes": 8,
    }
    return EncDecSpeakerLabelModel(_asr_config(decoder=decoder))
