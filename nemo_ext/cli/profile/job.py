"""A stock model, and a short epoch of the user's own speech for it."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

from nemo.collections.common.data.lhotse.dataloader import LhotseDataLoadingConfig
from nemo.core.classes import ModelPT
from omegaconf import DictConfig

from nemo_ext.cli.audio import with_readable_audio
from nemo_ext.cli.clips import passes_duration_filter
from nemo_ext.cli.formats.archives import is_archive
from nemo_ext.cli.formats.datasets import Speech, absent_files
from nemo_ext.cli.formats.recipes import section
from nemo_ext.cli.profile.stock_model import stock_model
from nemo_ext.errors import InputError
from nemo_ext.training.manifests.manifest import Utterance, write_manifest

DEFAULT_BATCH_SIZE = 8

_LHOTSE_SAMPLE = 5_000  # its buckets fill badly from a single short epoch
_LHOTSE_BATCHING = ("batch_duration", "bucket_batch_size", "batch_tokens")
# Options of a dataset section that name files of their own, beside the speech.
_AUGMENTATION_FILES = {"noise_path": "noise_path", "rir_path": "rir_enabled", "extra_fields": "extra_fields"}
_PERTURBATION_FILES = ("manifest_path", "rir_manifest_path", "noise_manifest_paths", "bg_noise_manifest_paths")


@dataclass
class Job:
    """What is profiled.

    Attributes:
        origin: the recipe or `.nemo` file that the user named.
        loads_its_model: whether the model comes from a `.nemo` file, so that no override can change its modules.
        sample: the utterances that `train_ds` reads. It is empty unless the speech came from plain manifests.
        notes: remarks to print with the results.
    """

    origin: Path
    model: ModelPT
    loads_its_model: bool
    sample_rate: int
    speech: Speech
    sample: list[Utterance]
    train_ds: dict[str, Any]
    trainer: dict[str, Any]
    notes: list[str]


def prepare_job(
    recipe: DictConfig, origin: Path, speech: Speech, utterances: list[Utterance], steps: int, folder: Path
) -> Job:
    """`utterances` are those of `speech` in a random order. If there are none, NeMo's loader reads `speech` itself."""
    trainer = section(recipe, "trainer", origin, allow_unset=True, without=["callbacks"]) or {}
    trainer = {key: value for key, value in trainer.items() if value != "???"}
    model, loads_its_model, notes = stock_model(recipe, origin, folder)
    sample_rate = model.preprocessor._sample_rate

    train_ds = {"sample_rate": sample_rate, "shuffle": True} | speech.train_ds
    if "prompt_format" in model.cfg:
        train_ds["use_lhotse"] = True
    if not any(train_ds.get(key) for key in ("batch_size", *(_LHOTSE_BATCHING if speech.uses_lhotse else ()))):
        train_ds["batch_size"] = DEFAULT_BATCH_SIZE
    if is_archive(origin):
        notes += _drop_absent_augmentation(train_ds)
    sample = _sample(train_ds, utterances, steps) if utterances else []
    if train_ds.get("use_lhotse"):
        _fill_in_blanks(train_ds, len(sample))
    if sample:
        if train_ds.get("channel_selector") is None and not train_ds.get("use_lhotse"):
            train_ds["channel_selector"] = "average"
        # A tokenizer for several languages needs the spans.
        entries = [dataclasses.replace(each, extra=each.extra | {"text": each.spans or each.text}) for each in sample]
        train_ds["manifest_filepath"] = str(write_manifest(folder / "train.json", entries))
        train_ds |= dict.fromkeys(("is_concat", "is_code_switched", "is_tarred"), False)
    return Job(origin, model, loads_its_model, sample_rate, speech, sample, train_ds, trainer, notes)


def _sample(train_ds: dict[str, Any], utterances: list[Utterance], steps: int) -> list[Utterance]:
    """One epoch of `steps` batches, so that bucketing trains on the same audio as the rest. Lhotse gets more."""
    count = steps * (train_ds.get("batch_size") or DEFAULT_BATCH_SIZE)
    count = max(count, _LHOTSE_SAMPLE) if train_ds.get("use_lhotse") else count
    chosen = [each for each in utterances if passes_duration_filter(each, train_ds)][:count]
    if not chosen:
        raise InputError("min_duration and max_duration of model.train_ds leave no utterance; widen them.")
    return list(with_readable_audio(chosen))


def _fill_in_blanks(train_ds: dict[str, Any], utterances: int) -> None:
    """Published models have `null` for numbers that NeMo's lhotse loader must have. They get its defaults."""
    schema = get_type_hints(LhotseDataLoadingConfig)
    if utterances and train_ds.get("num_buckets") is None:
        batches = utterances // (train_ds.get("batch_size") or DEFAULT_BATCH_SIZE)
        train_ds["num_buckets"] = min(LhotseDataLoadingConfig.num_buckets, max(batches, 2))
    for key in [key for key, value in train_ds.items() if value is None and schema.get(key) in (int, float, bool, str)]:
        del train_ds[key]


def _drop_absent_augmentation(train_ds: dict[str, Any]) -> list[str]:
    """A saved model remembers the noise files of the machine that trained it."""
    absent = {}
    for key, switch in _AUGMENTATION_FILES.items():
        if train_ds.get(switch) and (files := absent_files(_paths_of(train_ds.get(key)))):
            absent[key] = files[0]
            train_ds.pop(key)
            train_ds.pop(switch, None)
    if isinstance(augmentor := train_ds.get("augmentor"), dict):
        for name, options in list(augmentor.items()):
            if files := absent_files([(options or {}).get(key) for key in _PERTURBATION_FILES]):
                absent[f"augmentor.{name}"] = files[0]
                del augmentor[name]
    return [f"This ran without model.train_ds.{key}, whose file {file} is not here." for key, file in absent.items()]


def _paths_of(option: Any) -> Any:
    if isinstance(option, list):
        return [_paths_of(each) for each in option]
    return [value for key, value in option.items() if "path" in key] if isinstance(option, dict) else option
