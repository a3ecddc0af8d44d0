"""Comparing what the shards of a tarred set or a Shar hold with what its manifest or its cuts list.

NeMo and lhotse take a shard that ends early for a short one, so every reader of such a set comes here first.
"""

import io
import re
import tarfile
import warnings
from collections import Counter, defaultdict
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
from nemo_ext.formats.files import is_remote
from nemo_ext.formats.json_lines import read_entries

Check = Callable[[], None]  # reads one shard, and raises `InputError` unless it is whole
Held = Sequence[tuple[str, list[str]]]  # each tar file, with its `recordings_in`
ShardsOf = defaultdict[str, set[tuple[Path, int]]]  # for each recording, its manifest and its `shard_id` there

_FIRST_SHARDS = 8
_LONGEST_ENDING = tarfile.RECORDSIZE + 2 * tarfile.BLOCKSIZE
_AUDIO = VALID_FILE_FORMATS.lower().split(";")  # a shard may also hold transcripts under the same names
_SEGMENT_MARK = re.compile(r"-sub\d+(?=(\.\w+)?$)")  # the row `a-sub1.wav` is a part of the member `a.wav`


def lhotse_checks(readers: Iterable[Any], *, quick: bool = False) -> list[Check]:
    """For each shard under lhotse's lazy iterators, or with `quick` for each that `needs_reading`.

    A row that a duration filter among the iterators drops need not be there.
    """
    readers, checks = list(readers), list[tuple[Iterable[Any], Check]]()
    filters = [each.predicate for each in readers if isinstance(getattr(each, "predicate", None), DurationFilter)]
    for reader in readers:
        if isinstance(reader, LazySharIterator):
            if folder := getattr(reader, "in_dir", None):
                shar_fields(folder)  # refuses a gap in the numbers
            checks += [(files.values(), partial(_check_shar, files)) for files in reader.shards]
        elif isinstance(reader, LazyNeMoTarredIterator):
            for number, tar in reader.shard_id_to_tar_path.items():
                checks.append(([tar], partial(_check_tar, tar, reader.shard_id_to_manifest[number], filters)))
    return [check for place, (files, check) in enumerate(checks) if not quick or needs_reading(place, files)]


def needs_reading(place: int, files: Iterable[Any]) -> bool:
    """For a command that uses a few batches of a vast set: its first shards, and those that do not end as usual."""
    return place < _FIRST_SHARDS or not all(map(_ends_as_usual, map(str, files)))


def shar_checks(shar: Path | Mapping[str, Sequence[Any]]) -> list[Check]:
    """For each shard of a Shar folder, or of lhotse's `fields`. A file that is missing is refused at once."""
    fields = shar_fields(shar) if isinstance(shar, Path) else shar
    if len({len(files) for files in fields.values()}) > 1:
        _check_numbers(fields, {_number(file) for files in fields.values() for file in files})
        longest = max(fields.values(), key=len)
        number, _ = Counter(map(_number, longest)).most_common(1)[0]
        rivals = " and ".join(str(file) for file in longest if _number(file) == number)
        raise InputError(f"{rivals} are the same shard; keep one, and move the rest away.")
    return [partial(_check_shar, dict(zip(fields, files, strict=True))) for files in zip(*fields.values(), strict=True)]


def shar_fields(folder: Path) -> dict[str, list[Path]]:
    """The files of each field. A gap in their numbers is refused."""
    fields: dict[str, list[Path]] = {"cuts": []}
    for file in sorted([*folder.glob("[!.]*.jsonl*"), *folder.glob("[!.]*.tar*")]):
        fields.setdefault(file.name.partition(".")[0], []).append(file)
    if numbers := [_number(file) for files in fields.values() for file in files]:
        _check_numbers(fields, range(min(numbers), max(numbers) + 1))
        if min(numbers) > 0:
            warnings.warn(f"{folder} begins at shard {min(numbers)}, so it may be part of a set.", stacklevel=1)
    return fields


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
    """By the names under which NeMo's own tarred datasets list them. No audio format begins with zeros."""
    with _reading(tar):
        members = ((Path(name), any(content[:64])) for name, content in _members(tar))
        return [name.stem for name, has_header in members if has_header and name.suffix[1:].lower() in _AUDIO]


def check_recordings(dataset: Any, held: Held, manifests: Iterable[Any], *, every_row: bool = True) -> None:
    """For NeMo's own tarred datasets. The user may name only some of a manifest's shards, but each must be whole.

    Args:
        manifests: read only to find the shard of a recording that is missing.
        every_row: whether the dataset must also give each of its rows exactly once.
    """
    listed = dataset.manifest_processor.collection.mapping  # what its filters leave
    found = Counter(name for _, names in held for name in names)
    missing = {name for name in listed if name not in found and _SEGMENT_MARK.sub("", name) not in found}
    if every_row and (repeated := [name for name in listed if found[name] > 1]):
        raise InputError(
            f"the tar files hold {repeated[0]} more than once, and NeMo would read its rows for each; name each shard "
            "once, or set use_lhotse=true."
        )
    if every_row and (segments := listed.keys() - found.keys() - missing):
        raise InputError(f"only lhotse reads a row such as {min(segments)}; set use_lhotse=true.")
    if missing:
        _check_named_shards(held, missing, _shards_by_recording(manifests), is_sample=len(held) < len(tars_of(dataset)))
    if missing and every_row:
        warnings.warn(
            f"tarred_audio_filepaths names only some of the manifest's shards, so {len(listed) - len(missing):,} of "
            f"its {len(listed):,} recordings are read.",
            stacklevel=1,
        )


def name_of(cut: Any) -> str:
    """With its shard, if it has one."""
    custom = getattr(cut, "custom", None) or {}
    shard = custom.get("tar_origin") or custom.get("shard_origin")
    return f"{cut.id} of {shard}" if shard else str(cut.id)


def _check_named_shards(held: Held, missing: set[str], shards_of: ShardsOf, *, is_sample: bool) -> None:
    """Raise unless each recording that is `missing` belongs to a shard that was not read."""
    if not is_sample and (unplaced := [name for name in missing if not shards_of[name]]):
        raise InputError(
            f"the tar files lack {len(unplaced):,} of the recordings in their manifest, such as {min(unplaced)}, "
            "whose row has no shard_id; see that every shard is named and whole."
        )
    lost_from = {shard: name for name in sorted(missing, reverse=True) for shard in shards_of[name]}
    for tar, names in held:
        own = {shard for name in names for shard in shards_of[name]}
        if lost := [lost_from[shard] for shard in own & lost_from.keys()]:
            raise InputError(f"{tar} lacks {min(lost)}, which its manifest lists; copy that shard again.")
        if not names or not (own or is_sample):
            raise InputError(f"{tar} holds no recording of its manifest; copy that shard again, or leave it out.")


def _shards_by_recording(manifests: Iterable[Any]) -> ShardsOf:
    """Each manifest numbers its shards by itself, and two manifests may use one name."""
    shards: ShardsOf = defaultdict(set)
    for manifest in filter(Path.is_file, map(Path, manifests)):
        for _, row in read_entries(manifest):
            if "shard_id" in row:
                shards[Path(row.get("audio_filepath", "")).stem].add((manifest, row["shard_id"]))
    return shards


def _ends_as_usual(file: str) -> bool:
    """A tar file ends with 1 to 11 KiB of zeros. A compressed or remote file shows nothing without being read."""
    if is_remote(file):
        return True
    try:
        with Path(file).open("rb") as stream:
            stream.seek(max(0, (size := stream.seek(0, io.SEEK_END)) - _LONGEST_ENDING))
            tail = stream.read()
    except OSError:
        return False
    is_closed = size % tarfile.BLOCKSIZE == 0 and not any(tail[-2 * tarfile.BLOCKSIZE :])
    return any(tail) and (is_closed or not file.endswith(".tar"))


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
            if not is_remote(str(file)) and not Path(file).stat().st_size and ".gz" in Path(file).suffixes:
                raise EOFError("it is empty")  # gzip would take it for a shard of no cuts
            counts[field] = sum(
                1 for _ in (TarIterator(file) if ".tar" in Path(file).suffixes else LazyJsonlIterator(file))
            )
    fewest, most = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    if counts[fewest] < counts[most]:
        raise InputError(
            f"{files[fewest]} holds {counts[fewest]:,} of the {counts[most]:,} cuts in {files[most]}; "
            "copy that shard again."
        )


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
