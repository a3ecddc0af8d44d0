"""Turning a user's recipe or `.nemo` file into a stock model with a short epoch of their own data."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo.collections.asr import models
from nemo.core.classes import ModelPT
from omegaconf import DictConfig, OmegaConf

from nemo_ext.conversion.config import to_stock
from nemo_ext.errors import InputError
from nemo_ext.formats.archives import read_config
from nemo_ext.formats.manifest import Utterance, write_manifest
from nemo_ext.formats.recipes import section
from nemo_ext.ops.normalize.options import FIXED
from nemo_ext.replacements import REPLACEMENTS
from nemo_ext.tools.audio import with_readable_audio
from nemo_ext.tools.from_recipe import module_of, preprocessor_of

OWN_DATA_SOURCES = ("is_tarred", "tarred_audio_filepaths", "shar_path", "cuts_path", "input_cfg")
_TRAINER_KEYS = ("accelerator", "precision", "gradient_clip_val", "benchmark", "deterministic")
_UTTERANCES_A_DYNAMIC_BATCH = 64


@dataclass
class Job:
    """`modules` holds the `stock` and the `fast` value of each swapped attribute, so one model serves every run."""

    model: ModelPT
    modules: dict[str, dict[str, Any]]
    train_ds: DictConfig
    trainer: dict[str, Any]
    loads_its_model: bool
    has_plain_manifest: bool


def prepare_job(recipe: DictConfig, origin: Path, utterances: list[Utterance] | None, steps: int, folder: Path) -> Job:
    """`utterances` replaces the recipe's training data; with None, its tarred or lhotse source is read as it is."""
    train_ds = section(recipe, "model.train_ds", origin) or {}
    trainer = {key: value for key, value in (section(recipe, "trainer", origin) or {}).items() if key in _TRAINER_KEYS}
    for key in ("validation_ds", "test_ds"):
        if key in recipe.model:  # unused here, and often left unset
            recipe.model[key] = None
    config = section(recipe, "model", origin) or {}
    # A schedule would need the real run's length, and costs no time.
    optim = {key: value for key, value in (config.get("optim") or {}).items() if key != "sched"}

    base = origin if origin.suffix == ".nemo" else None if "encoder" in config else _fine_tuned_file(recipe)
    if base not in (None, origin):
        config = read_config(base)
    modules_recipe = OmegaConf.create({"model": config})
    swapped = [each for each in REPLACEMENTS if each.by_default]
    fast = {each.attribute: module_of(each, modules_recipe, origin) for each in swapped}
    preprocessor = fast["preprocessor"] = preprocessor_of(modules_recipe, origin)
    config = {key: value for key, value in to_stock(config, strict=False).items() if not key.endswith("_ds")}
    if preprocessor.featurizer.normalize_kind == FIXED:
        config["preprocessor"]["normalize"] = None  # stock crashes on fixed statistics in a batch
    config["optim"] = optim or {"name": "adamw", "lr": 1e-4}
    if base:
        model = models.ASRModel.restore_from(str(base), OmegaConf.create(config), map_location="cpu")
    else:
        model = _build(config, origin)
    preprocessor.load_state_dict(model.preprocessor.state_dict())
    modules = {name: {"stock": getattr(model, name), "fast": module} for name, module in fast.items() if module}

    defaults = {"sample_rate": preprocessor.featurizer.sample_rate, "batch_size": 8, "shuffle": True}
    train_ds = train_ds if "batch_duration" in train_ds else defaults | train_ds
    if utterances is not None:
        train_ds = _on_a_sample(train_ds, utterances, steps, folder)
    has_plain_manifest = utterances is not None and not train_ds.get("use_lhotse")
    return Job(model, modules, OmegaConf.create(train_ds), trainer, base is not None, has_plain_manifest)


def _on_a_sample(train_ds: dict[str, Any], utterances: list[Utterance], steps: int, folder: Path) -> dict[str, Any]:
    """An epoch of `steps` batches, so that every run trains on the same audio however it batches it."""
    shortest, longest = train_ds.get("min_duration") or 0, train_ds.get("max_duration") or math.inf
    count = steps * (train_ds.get("batch_size") or _UTTERANCES_A_DYNAMIC_BATCH)
    chosen = [utterance for utterance in utterances if shortest <= utterance.duration <= longest][:count]
    if not chosen:
        raise InputError("min_duration and max_duration of model.train_ds leave no utterance; widen them.")
    train_ds = {key: value for key, value in train_ds.items() if key not in (*OWN_DATA_SOURCES, "is_concat")}
    if train_ds.get("channel_selector") is None and not train_ds.get("use_lhotse"):
        train_ds["channel_selector"] = "average"
    return train_ds | {"manifest_filepath": str(write_manifest(folder / "train.json", with_readable_audio(chosen)))}


def _fine_tuned_file(recipe: DictConfig) -> Any:
    """A fine-tuning recipe describes the data and the optimizer, and names a model for the rest."""
    if name := recipe.get("init_from_pretrained_model"):
        return models.ASRModel.from_pretrained(name, return_model_file=True)
    return recipe.get("init_from_nemo_model")


def _build(config: dict[str, Any], origin: Path) -> ModelPT:
    """NeMo's recipes leave the class to their script, but their sections tell which it is."""
    if "target" in config:
        return models.ASRModel.from_config_dict(OmegaConf.create(config))
    subwords = "tokenizer" in config
    if "prompt_format" in config:
        name = "EncDecMultiTaskModel"
    elif "joint" in config:
        name = f"EncDec{'HybridRNNTCTC' if 'aux_ctc' in config else 'RNNT'}{'BPE' * subwords}Model"
    elif str((config.get("decoder") or {}).get("_target_")).endswith(".ConvASRDecoder"):
        name = "EncDecCTCModel" + "BPE" * subwords
    else:
        raise InputError(
            f"{origin}: cannot tell the model's class; add +model.target=nemo.collections.asr.models.<Class>."
        )
    return getattr(models, name)(OmegaConf.create(config))
