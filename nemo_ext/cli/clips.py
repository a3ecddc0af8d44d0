"""Each utterance of a dataset once, without augmentation, as the recipe's loader reads it."""

import functools
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from nemo.collections.asr.data.audio_to_text_dataset import get_audio_to_text_bpe_dataset_from_config
from nemo.collections.common.data.lhotse import dataloader
from omegaconf import OmegaConf
from torch import Tensor

from nemo_ext.cli.audio import load_audio, name_of, with_readable_audio
from nemo_ext.cli.formats.datasets import Speech
from nemo_ext.errors import InputError
from nemo_ext.files import check_output
from nemo_ext.progress import progress
from nemo_ext.quiet_nemo import explained
from nemo_ext.training.loader_inspection import lazy_nodes
from nemo_ext.training.manifests import shards
from nemo_ext.training.manifests.manifest import Utterance, write_manifest

_ANY_RATE = 16000  # for a loader that is built only to find its shards
_FILTERS = ("min_duration", "max_duration", "max_cer", "min_context_speaker_similarity", "keep")
_LHOTSE_READS = (
    *("input_cfg", "manifest_filepath", "tarred_audio_filepaths", "cuts_path", "shar_path"),
    *("skip_missing_manifest_entries", "tarred_random_access", "channel_selector", "force_map_dataset"),
    *("force_iterable_dataset", *_FILTERS),
)
_NEMO_READS = (
    *("manifest_filepath", "is_tarred", "tarred_audio_filepaths", "shard_manifests", "hf_data_cfg"),
    *("audio_key", "text_key", "sample_rate_key", "streaming", "int_values", "trim_silence", "channel_selector"),
    *_FILTERS,
)


@dataclass(frozen=True)
class Clip:
    """`load` gives float32 `[samples]`, and may be called from any thread."""

    name: str
    load: Callable[[], Tensor]


def clips_of(speech: Speech, sample_rate: int, *, filtered: bool, sparing: Path | None = None) -> Iterator[Clip]:
    """Yield each utterance once, whatever the mixing weights. Call `check_whole` first.

    Args:
        filtered: whether the section's `min_duration`, `max_duration` and other filters apply.
        sparing: a file about to be written, which is refused if it proves to be one of the recordings.
    """
    train_ds = _options(speech, filtered)
    with _reading(speech):
        if speech.manifests and speech.uses_lhotse:
            with tempfile.TemporaryDirectory() as folder:
                # Our reader takes more forms than lhotse's, and names the line of a mistake.
                tidy = write_manifest(Path(folder, "tidy.json"), with_readable_audio(speech.utterances()))
                yield from _through_lhotse(train_ds | {"manifest_filepath": str(tidy)}, sample_rate, None)
        elif speech.manifests:
            for utterance in speech.utterances():
                if passes_duration_filter(utterance, train_ds):
                    channel, trim = train_ds.get("channel_selector"), bool(train_ds.get("trim_silence"))
                    load = functools.partial(load_audio, utterance, sample_rate, channel, trim=trim)
                    yield Clip(name_of(utterance), load)
        elif speech.uses_lhotse:
            yield from _through_lhotse(train_ds, sample_rate, sparing)
        else:
            yield from _through_nemo(train_ds, sample_rate, speech.name)


def check_whole(speech: Speech, *, filtered: bool, quick: bool = False) -> None:
    """Refuse a tarred set or a Shar that holds less than it lists. With `quick`, see `shards.needs_reading`."""
    if speech.manifests:
        return
    train_ds = _options(speech, filtered)
    with _reading(speech):
        if speech.uses_lhotse:
            for folder in speech.shar_folders():
                shards.check_numbers(shards.shar_fields(folder))  # lhotse would not name a file that is missing
            for sampler in _samplers(train_ds, _ANY_RATE):
                for check in _progress(shards.lhotse_checks(lazy_nodes(sampler.cuts), quick=quick)):
                    check()
        elif train_ds.get("is_tarred"):
            for part in shards.tarred_parts(_dataset(train_ds, _ANY_RATE, speech.name)):
                named = enumerate(shards.tars_of(part))
                tars = [tar for place, tar in named if not quick or shards.needs_reading(place, [tar])]
                held = [(tar, shards.recordings_in(tar)) for tar in _progress(tars)]
                shards.check_recordings(part, held, speech.manifest_files(), every_row=not quick)


def passes_duration_filter(utterance: Utterance, train_ds: dict[str, Any]) -> bool:
    return (train_ds.get("min_duration") or 0) <= utterance.duration <= (train_ds.get("max_duration") or math.inf)


def _options(speech: Speech, filtered: bool) -> dict[str, Any]:
    return {key: value for key, value in speech.train_ds.items() if filtered or key not in _FILTERS}


def _reading(speech: Speech) -> AbstractContextManager[None]:
    return explained(f"NeMo cannot read {speech.name}", "check its paths and options")


def _progress(per_shard: list[Any]) -> Iterable[Any]:
    return progress(per_shard, "Checking that the shards are whole", unit="shard")


def _samplers(train_ds: dict[str, Any], sample_rate: int) -> Iterator[Any]:
    """A lhotse sampler for the section, or with `multi_config` for each of its parts."""
    for part in train_ds.values() if train_ds.get("multi_config") else [train_ds]:
        if isinstance(part, dict) and part.keys() & set(_LHOTSE_READS):
            options = {key: part[key] for key in _LHOTSE_READS if part.get(key) is not None}
            once = {"sample_rate": sample_rate, "force_finite": True, "batch_size": 1, "shard_seed": 0}
            config = dataloader.make_structured_with_schema_warnings(OmegaConf.create(options | once))
            yield dataloader.get_lhotse_sampler_from_config(config, global_rank=0, world_size=1)[0]


def _through_lhotse(train_ds: dict[str, Any], sample_rate: int, sparing: Path | None) -> Iterator[Clip]:
    for cut in (cut for sampler in _samplers(train_ds, sample_rate) for cuts in sampler for cut in cuts):
        sources = cut.recording.sources if hasattr(cut, "recording") else []
        files = [Path(each.source) for each in sources if each.type == "file"]
        if sparing:
            check_output(sparing, keeping=files)
        name = str(files[0]) if files else shards.name_of(cut)
        yield Clip(name, functools.partial(_load_cut, cut, name))


def _load_cut(cut: Any, name: str) -> Tensor:
    with explained(f"cannot load {name}", "check the recording and its entry"):
        return torch.from_numpy(cut.load_audio()).float().mean(0)


class _NoTokens:
    """Stands in for the tokenizer, so that the transcripts may be in any form."""

    def text_to_ids(self, text: object) -> list[int]:
        return []


def _dataset(train_ds: dict[str, Any], sample_rate: int, name: str) -> Any:
    options = {key: train_ds[key] for key in _NEMO_READS if key in train_ds}
    once = {"sample_rate": sample_rate, "shuffle": False, "batch_size": 1, "bucketing_strategy": "fixed_order"}
    config = OmegaConf.create(options | once | {"use_start_end_token": False, "return_sample_id": True})
    dataset = get_audio_to_text_bpe_dataset_from_config(config, 0, 0, 1, tokenizer=_NoTokens())
    if dataset is None:
        raise InputError(f"{name} is tarred, so it needs both manifest_filepath and tarred_audio_filepaths.")
    return dataset


def _through_nemo(train_ds: dict[str, Any], sample_rate: int, name: str) -> Iterator[Clip]:
    dataset = _dataset(train_ds, sample_rate, name)
    for part in getattr(dataset, "datasets", [dataset]):
        for audio, *_, index in part:
            file = part.get_manifest_sample(index).audio_file if hasattr(part, "get_manifest_sample") else index
            yield Clip(f"{file} in {name}", functools.partial(_mono, audio))


def _mono(audio: Tensor) -> Tensor:
    return audio if audio.ndim == 1 else audio.mean(1)
