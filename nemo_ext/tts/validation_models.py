"""Loading the ASR, speaker and UTMOS models that score generated speech in validation, on the CPU."""

import tarfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from nemo.collections.asr.models import ASRModel, EncDecSpeakerLabelModel
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from nemo_ext.errors import InputError
from nemo_ext.tts.options import Config, eval_model_sources


def load_validation_models(config: Config, trainer: Trainer | None = None) -> dict[str, Any]:
    """What stock's `__init__` would load for `config`, in the same order, under stock's attribute names.

    Given a `trainer`, every rank must call this. They take turns, since NeMo would open a half-downloaded file.
    """
    if trainer is None or trainer.world_size == 1:
        return _load(config)
    # Nodes may share a cache, so the very first rank goes alone. Then the first of each other node, then the rest.
    own_turn = 0 if trainer.global_rank == 0 else 1 if trainer.local_rank == 0 else 2
    for _ in range(own_turn):
        trainer.strategy.barrier()
    models = _load(config)
    for _ in range(2 - own_turn):
        trainer.strategy.barrier()
    return models


def _load(config: Config) -> dict[str, Any]:
    sources = eval_model_sources(config)
    models: dict[str, Any] = dict.fromkeys(("_eval_asr_model", "whisper_processor", "whisper_model"))
    if config.get("use_multilingual_asr"):
        _refuse_missing_path("whisper", sources["whisper"])
        models["whisper_processor"] = WhisperProcessor.from_pretrained(sources["whisper"])
        whisper = WhisperForConditionalGeneration.from_pretrained(sources["whisper"])
        models["whisper_model"] = whisper.requires_grad_(False).eval()
    else:
        models["_eval_asr_model"] = _load_nemo_model(ASRModel, "asr", sources["asr"])
    models["_eval_speaker_verification_model"] = _load_nemo_model(
        EncDecSpeakerLabelModel, "speaker", sources["speaker"]
    )
    if config.get("use_utmos"):
        # Importing it fails, with NeMo's advice on installing it, when the optional package is missing.
        from nemo.collections.tts.modules.utmosv2 import UTMOSv2Calculator

        models["_utmos_calculator"] = UTMOSv2Calculator(device="cpu")
    return models


def _load_nemo_model(kind: Any, role: str, source: str) -> torch.nn.Module:
    _refuse_missing_path(role, source)
    cpu = torch.device("cpu")
    if Path(source).is_file():
        model = kind.restore_from(source, map_location=cpu)
    else:
        try:
            model = kind.from_pretrained(source, map_location=cpu)
        except (tarfile.ReadError, EOFError):  # An interrupted download stays in NeMo's cache.
            model = kind.from_pretrained(source, map_location=cpu, refresh_cache=True)
    if not isinstance(model, kind):
        raise InputError(
            f"model.eval_models.{role}: {source} is a {type(model).__name__}; it must be an {kind.__name__}."
        )
    model.freeze()
    return model


def _refuse_missing_path(role: str, source: str) -> None:
    # Otherwise a mistyped path is sent to a model hub as a name.
    looks_like_path = source.endswith(".nemo") or source.startswith(".") or Path(source).is_absolute()
    if looks_like_path and not Path(source).exists():
        raise InputError(f"model.eval_models.{role}: {source} does not exist; give an existing path or a model name.")
