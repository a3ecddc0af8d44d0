"""Working out which speech a command reads: the paths on its command line, or the recipe's `train_ds`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from nemo_ext.cli.formats.recipes import section
from nemo_ext.errors import InputError
from nemo_ext.files import SHAR_CUTS, expand_paths, from_home, is_remote
from nemo_ext.training.manifests.json_lines import read_entries
from nemo_ext.training.manifests.manifest import Utterance, read_manifest

_LHOTSE_SOURCES = ("shar_path", "cuts_path", "input_cfg", "multi_config")
# The keys of a dataset section that say where its speech is, or how its parts are joined.
_SOURCE_KEYS = (
    *_LHOTSE_SOURCES,
    *("manifest_filepath", "is_tarred", "tarred_audio_filepaths", "shard_manifests", "hf_data_cfg"),
    *("is_concat", "is_code_switched", "bucketing_batch_size", "bucketing_weights", "max_open_streams"),
)
_NUMBERS = {"min_duration": float, "max_duration": float, "batch_size": int, "num_workers": int}


@dataclass(frozen=True)
class Speech:
    """A dataset section. `manifests` is empty unless they are plain local files, which we can read without NeMo."""

    train_ds: dict[str, Any]
    manifests: list[str]
    name: str

    @property
    def uses_lhotse(self) -> bool:
        return bool(self.train_ds.get("use_lhotse"))

    def utterances(self, *, need_text: bool = False) -> Iterator[Utterance]:
        text_field = self.train_ds.get("text_field", "text") if self.uses_lhotse else "text"
        for path in self.manifests:
            yield from read_manifest(path, need_text=need_text, text_field=text_field, skip_marked=self.uses_lhotse)

    def manifest_files(self) -> Iterator[Path]:
        return (path for name in _strings(self.train_ds.get("manifest_filepath")) for path in expand_paths(name))

    def shar_folders(self) -> list[Path]:
        names = _strings([self.train_ds.get("shar_path"), self.train_ds.get("input_cfg")])
        return [Path(name) for name in names if os.path.isdir(name) and any(Path(name).glob(SHAR_CUTS))]  # noqa: PTH112

    def files(self) -> Iterator[Path]:
        """The files that it is read from, as far as they can be known without NeMo."""
        for name in _strings([self.train_ds.get(key) for key in _SOURCE_KEYS]):
            for path in expand_paths(name):
                if not os.path.exists(path):  # noqa: PTH110
                    break
                yield from path.iterdir() if path.is_dir() else [path]
        for utterance in self.utterances():
            yield from utterance.recordings
            if isinstance(text_file := utterance.extra.get("text_filepath"), str):
                yield Path(text_file)


def speech_of(recipe: DictConfig, origin: str | Path, given: Sequence[str | Path] = ()) -> Speech:
    """`given` are manifests, tarred manifests, a file of lhotse cuts or Shar folders, in place of the recipe's."""
    if not given:
        return _of_section(_train_ds(recipe, origin, without=()), origin)
    names = [str(from_home(each)) if str(each).startswith("~") else str(each) for each in given]
    options, name = loading_options(recipe, origin), ", ".join(names)
    kinds = {_kind(each) for each in names}
    if len(kinds) > 1:
        raise InputError(f"{name} are of different kinds; list them in model.train_ds.input_cfg instead.")
    if kinds == {"plain"}:
        return Speech(options | {"manifest_filepath": names}, names, name)
    if kinds == {"tarred"}:
        return Speech(_with_shards_listed(options | _tarred_source(names, recipe, origin)), [], name)
    parts = [
        {"type": "lhotse_shar", "shar_path": each} if kinds == {"shar"} else {"type": "lhotse", "cuts_path": each}
        for each in names
    ]
    return Speech(options | {"use_lhotse": True, "input_cfg": [part | {"weight": 1} for part in parts]}, [], name)


def loading_options(recipe: DictConfig, origin: str | Path) -> dict[str, Any]:
    """The recipe's `train_ds` without its speech."""
    return _train_ds(recipe, origin, without=_SOURCE_KEYS)


def absent_files(paths: Any) -> list[str]:
    """The names in nested lists that lead to no local file. Of a pattern, only the first file is looked for."""
    return [name for name in _strings(paths) if is_remote(name) or not all(map(Path.exists, expand_paths(name)[:1]))]


def _train_ds(recipe: DictConfig, origin: str | Path, without: Sequence[str]) -> dict[str, Any]:
    """`model.train_ds` without its `???` values, which NeMo refuses only when it reads them."""
    options = section(recipe, "model.train_ds", origin, allow_unset=True, without=without) or {}
    options = {key: value for key, value in options.items() if value != "???"}
    for key, kind in _NUMBERS.items():
        try:
            if options.get(key) is not None:
                options[key] = kind(options[key])  # lhotse's loader takes them in quotes
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"{origin}: model.train_ds.{key} is {options[key]!r:.40}; give a number.") from None
    return options


def _of_section(train_ds: dict[str, Any], origin: str | Path) -> Speech:
    name = f"model.train_ds of {origin}"
    if train_ds.get("use_lhotse"):
        elsewhere = any(train_ds.get(key) for key in (*_LHOTSE_SOURCES, "tarred_audio_filepaths"))
    else:
        elsewhere = bool(train_ds.get("is_tarred") or train_ds.get("hf_data_cfg"))
    manifests = list(_strings(train_ds.get("manifest_filepath")))
    if elsewhere or any(map(is_remote, manifests)):
        return Speech(_with_shards_listed(train_ds), [], name)
    if not manifests:
        unused = [key for key in _LHOTSE_SOURCES if train_ds.get(key)]
        fix = f"{unused[0]} needs model.train_ds.use_lhotse=true" if unused else "give a manifest"
        raise InputError(f"{origin} names no speech to read; {fix}.")
    return Speech(train_ds, manifests, name)


def _kind(name: str) -> str:
    first = [*expand_paths(name), Path(name)][0]
    if first.is_dir():
        if not any(first.glob(SHAR_CUTS)):
            raise InputError(f"{name} is a folder, and not a Shar set; give a manifest.")
        return "shar"
    if first.exists() and not first.is_file():
        raise InputError(f"{name} is a pipe or a device, and a manifest is read twice; save it as a file.")
    _, entry = next(read_entries(first), ("", None))
    if not isinstance(entry, dict):
        return "plain"
    if "supervisions" in entry or "tracks" in entry:
        return "cuts"
    is_member = "shard_id" in entry or first.name == "tarred_audio_manifest.json"
    audio = str(entry.get("audio_filepath"))
    return "tarred" if is_member and not ((first.parent / audio).exists() or Path(audio).exists()) else "plain"


def _tarred_source(manifests: list[str], recipe: DictConfig, origin: str | Path) -> dict[str, Any]:
    """The tar files are those where NeMo's converter puts them, or else the recipe's."""
    beside = [_tars_beside(each) for each in manifests]
    if all(beside):
        tars: Any = beside[0] if len(beside) == 1 else [[each] for each in beside]
    else:
        others = [key for key in _SOURCE_KEYS if key != "tarred_audio_filepaths"]
        tars = _train_ds(recipe, origin, without=others).get("tarred_audio_filepaths")
    if not tars:
        raise InputError(
            f"{manifests[0]} lists a tarred set; give its tar files as ++model.train_ds.tarred_audio_filepaths=..."
        )
    several = [[each] for each in manifests] if len(manifests) > 1 else manifests[0]
    return {"is_tarred": True, "manifest_filepath": several, "tarred_audio_filepaths": tars}


def _with_shards_listed(train_ds: dict[str, Any]) -> dict[str, Any]:
    """NeMo's own tarred dataset expands a pattern of manifests only in a distributed run, so they are listed for it."""
    manifests, tars = train_ds.get("manifest_filepath"), train_ds.get("tarred_audio_filepaths")
    if train_ds.get("use_lhotse") or not (train_ds.get("is_tarred") and manifests and tars):
        return train_ds
    has_parts = isinstance(manifests, list) and (train_ds.get("is_concat") or isinstance(manifests[0], list))
    listed = [
        [str(path) for name in _strings(part) for path in ([name] if is_remote(name) else expand_paths(name))]
        for part in (manifests if has_parts else [manifests])
    ]
    if has_parts and isinstance(tars, list):
        tars = [list(_strings(part)) for part in tars]
    elif train_ds.get("is_concat"):
        return train_ds
    return train_ds | {"manifest_filepath": listed, "tarred_audio_filepaths": tars, "shard_manifests": False}


def _tars_beside(manifest: str) -> str | None:
    """The pattern of the tar files beside `manifest`. Its range is the manifest's, so a missing shard is noticed."""
    files = expand_paths(manifest)
    folder = files[0].parent.parent if files[0].parent.name == "sharded_manifests" else files[0].parent
    if not (present := len(list(folder.glob("audio_*.tar")))):
        return None
    listed = {entry["shard_id"] for file in files for _, entry in read_entries(file) if "shard_id" in entry}
    return str(folder / f"audio_{{{min(listed, default=0)}..{max(listed, default=present - 1)}}}.tar")


def _strings(value: Any) -> Iterator[str]:
    """Every string in nested lists and mappings, which leaves out the weight of a `[path, weight]` pair."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
