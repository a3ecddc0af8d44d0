"""Comparing what the shards of a tarred set or a Shar hold with what its manifest or its cuts list.

NeMo and lhotse take a shard that ends early for a short one, so every reader of such a set comes here first.
"""

import io
import re
import tarfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import soundfile
from lhotse.lazy import LazyJsonlIterator
from lhotse.serialization import open_best
from lhotse.shar.readers import LazySharIterator, TarIterator
from nemo.collections.asr.data.audio_to_text import VALID_FILE_FORMATS
from nemo.collections.common.data.lhotse.nemo_adapters import LazyNeMoTarredIterator
from nemo.collections.common.data.lhotse.sampling import DurationFilter
from torch.utils.data import IterableDataset

from nemo_ext.errors import InputError
from nemo_ext.formats.json_lines import read_entries

Check = Callable[[], None]  # reads one shard, and raises `InputError` unless it is whole

_AUDIO = VALID_FILE_FORMATS.lower().split(";")  # a shard may also hold transcripts under the same names
_SEGMENT_MARK = re.compile(r"-sub\d+(?=(\.\w+)?$)")  # the row `a-sub1.wav` is a part of the member `a.wav`


def lhotse_checks(readers: Iterable[Any]) -> list[Check]:
    """For each shard under lhotse's lazy iterators. A row that a duration filter among them drops need not be there."""
    readers, checks = list(readers), list[Check]()
    filters = [each.predicate for each in readers if isinstance(getattr(each, "predicate", None), DurationFilter)]
    for reader in readers:
        if isinstance(reader, LazySharIterator):
            checks += shar_checks(getattr(reader, "in_dir", None) or reader.streams)
        elif isinstance(reader, LazyNeMoTarredIterator):
            for number, tar in reader.shard_id_to_tar_path.items():
                checks.append(partial(_check_tar, tar, reader.shard_id_to_manifest[number], filters))
    return checks


def shar_checks(shar: Path | Mapping[str, Sequence[Any]]) -> list[Check]:
    """For each shard of a Shar folder, or of lhotse's `fields`. A file that is missing is refused at once."""
    fields = _fields_in(shar) if isinstance(shar, Path) else shar
    if len({len(files) for files in fields.values()}) > 1:
        _check_numbers(fields, {_number(file) for files in fields.values() for file in files})
    return [partial(_check_shar, dict(zip(fields, files, strict=True))) for files in zip(*fields.values(), strict=True)]


def tarred_parts(dataset: Any) -> list[Any]:
    """NeMo's own tarred datasets in a stream."""
    if hasattr(dataset, "datasets"):
        return [part for member in dataset.datasets for part in tarred_parts(member)]
    return [dataset] if isinstance(dataset, IterableDataset) and hasattr(dataset, "manifest_processor") else []


def tars_of(dataset: Any) -> list[str]:
    """This rank's shards of one of NeMo's own tarred datasets, from its webdataset pipeline."""
    stages = [stage for member in vars(dataset).values() for stage in getattr(member, "pipeline", ())]
    return [url for stage in stages for url in getattr(stage, "urls", ())]


def recordings_in(tar: str) -> list[str]:
    """By the names under which NeMo's own tarred datasets list them."""
    with _reading(tar):
        return [Path(name).stem for name, _ in _members(tar) if Path(name).suffix[1:].lower() in _AUDIO]


def check_recordings(dataset: Any, recordings: Iterable[str], manifests: Iterable[Any]) -> None:
    """For NeMo's own tarred datasets, which know no recording's shard. `manifests` are read only to name it."""
    listed = dataset.manifest_processor.collection.mapping  # what its filters leave
    found = Counter(recordings)
    if repeated := [name for name in listed if found[name] > 1]:
        raise InputError(
            f"the tar files hold {repeated[0]} more than once, and NeMo would read its rows for each; name each shard "
            "once, or set use_lhotse=true."
        )
    if missing := {name for name in listed if name not in found}:
        rows = (row for manifest in manifests if Path(manifest).is_file() for _, row in read_entries(Path(manifest)))
        row: Any = next((row for row in rows if Path(row.get("audio_filepath", "")).stem in missing), {})
        if _SEGMENT_MARK.search(row.get("audio_filepath", "")):
            raise InputError(f"only lhotse reads a row such as {row['audio_filepath']}; set use_lhotse=true.")
        shard = f"shard {row['shard_id']} (audio_{row['shard_id']}.tar)" if "shard_id" in row else "a shard"
        raise InputError(
            f"the tar files lack {len(missing):,} of the {len(listed):,} recordings in their manifest, such as "
            f"{row.get('audio_filepath', min(missing))} of {shard}; copy that shard again, and see that "
            "tarred_audio_filepaths names it."
        )


def name_of(cut: Any) -> str:
    """With its shard, if it has one."""
    custom = getattr(cut, "custom", None) or {}
    shard = custom.get("tar_origin") or custom.get("shard_origin")
    return f"{cut.id} of {shard}" if shard else str(cut.id)


def _check_tar(tar: str, rows: Iterable[dict[str, Any]], filters: list[DurationFilter]) -> None:
    with _reading(f"the manifest of {tar}"):
        kept = (row for row in rows if not row.get("_skipme") and all(_passes(row, each) for each in filters))
        listed = {_SEGMENT_MARK.sub("", row["audio_filepath"]) for row in kept}
    with _reading(tar):
        found = {name for name, content in _members(tar) if name in listed and _is_audio(content)}
    if missing := listed - found:
        raise InputError(
            f"{tar} gives {len(found):,} of the {len(listed):,} recordings that its manifest lists, and not "
            f"{min(missing)}; copy that shard again."
        )


def _check_shar(files: dict[str, Any]) -> None:
    counts = {}
    for field, file in files.items():
        with _reading(file):
            counts[field] = sum(
                1 for _ in (TarIterator(file) if ".tar" in Path(file).suffixes else LazyJsonlIterator(file))
            )
    fewest, most = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    if counts[fewest] < counts[most]:
        raise InputError(
            f"{files[fewest]} holds {counts[fewest]:,} of the {counts[most]:,} cuts in {files[most]}; "
            "copy that shard again."
        )


def _fields_in(folder: Path) -> dict[str, list[Path]]:
    fields: dict[str, list[Path]] = {"cuts": []}
    for file in sorted([*folder.glob("[!.]*.jsonl*"), *folder.glob("[!.]*.tar*")]):
        fields.setdefault(file.name.partition(".")[0], []).append(file)
    if numbers := [_number(file) for file in fields["cuts"]]:
        _check_numbers(fields, range(min(numbers), max(numbers) + 1))
        if min(numbers) > 0:
            warnings.warn(f"{folder} begins at shard {min(numbers)}, so it may be part of a set.", stacklevel=1)
    return fields


def _check_numbers(fields: Mapping[str, Sequence[Any]], expected: Iterable[int]) -> None:
    for field, files in fields.items():
        present = set(map(_number, files))
        if (lost := next((number for number in expected if number not in present), None)) is not None:
            place = Path(next(file for each in (files, *fields.values()) for file in each)).parent
            raise InputError(
                f"the Shar in {place} lacks its shard {field}.{lost:06d}; copy that shard again, or list the files "
                "that you mean under shar_path."
            )


def _number(file: Any) -> int:
    return int(["0", *re.findall(r"\.(\d+)(?=\.)", Path(file).name)][-1])


def _members(tar: str) -> Iterator[tuple[str, bytes]]:
    with open_best(tar, "rb") as stream, tarfile.open(fileobj=stream, mode="r|*") as archive:
        for member in archive:
            if member.isfile() and (content := archive.extractfile(member)):
                yield member.name, content.read()


def _passes(row: dict[str, Any], durations: DurationFilter) -> bool:
    return row.get("duration") is None or bool(durations.d_min <= row["duration"] <= durations.d_max)


def _is_audio(content: bytes) -> bool:
    try:
        soundfile.info(io.BytesIO(content))
    except soundfile.SoundFileError:
        return False
    return True


@contextmanager
def _reading(shard: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tarfile, gzip, json and lhotse each raise their own
        raise InputError(
            f"cannot read {shard} ({type(error).__name__}: {error!s:.200}); copy that shard again."
        ) from None
