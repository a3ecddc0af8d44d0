"""Comparing what the shards of a tarred set or a Shar hold with what its manifest or its cuts list.

NeMo and lhotse take a shard that ends early for a short one, without an error, so our readers check such a set first.
"""

import io
import re
import tarfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import soundfile
from lhotse.lazy import LazyJsonlIterator
from lhotse.serialization import open_best
from lhotse.shar.readers import LazySharIterator, TarIterator
from nemo.collections.common.data.lhotse.nemo_adapters import LazyNeMoTarredIterator
from nemo.collections.common.data.lhotse.sampling import DurationFilter
from torch.utils.data import IterableDataset

from nemo_ext.errors import InputError
from nemo_ext.files import is_remote
from nemo_ext.quiet_nemo import explained
from nemo_ext.training.manifests.json_lines import read_entries

_FIRST_SHARDS = 8
_SEGMENT_MARK = re.compile(r"-sub\d+(?=(\.\w+)?$)")  # the row `a-sub1.wav` is a part of the member `a.wav`
_FIX = "copy that shard again"


def lhotse_checks(readers: Iterable[Any], *, quick: bool = False) -> list[Callable[[], None]]:
    """One check for each shard of lhotse's lazy `readers`. It reads the shard, and raises unless that is whole.

    With `quick`, only the shards that `needs_reading` selects are checked.
    """
    readers, checks = list(readers), []
    filters = [each.predicate for each in readers if isinstance(getattr(each, "predicate", None), DurationFilter)]
    for reader in readers:
        if isinstance(reader, LazySharIterator):
            if folder := getattr(reader, "in_dir", None):
                check_numbers(shar_fields(folder))
            checks += [(files.values(), partial(check_shar_shard, files)) for files in reader.shards]
        elif isinstance(reader, LazyNeMoTarredIterator):
            for number, tar in reader.shard_id_to_tar_path.items():
                checks.append(([tar], partial(_check_tar, tar, reader.shard_id_to_manifest[number], filters)))
    return [check for index, (files, check) in enumerate(checks) if not quick or needs_reading(index, files)]


def needs_reading(index: int, files: Iterable[Any]) -> bool:
    """Whether a quick check reads this shard: it is among the first, or the end of a local file looks damaged."""
    return index < _FIRST_SHARDS or not all(is_remote(file) or _has_intact_end(file) for file in map(str, files))


def shar_fields(folder: Path) -> dict[str, list[Path]]:
    fields: dict[str, list[Path]] = {"cuts": []}
    for file in sorted([*folder.glob("[!.]*.jsonl*"), *folder.glob("[!.]*.tar*")]):
        fields.setdefault(file.name.partition(".")[0], []).append(file)
    return fields


def check_numbers(fields: Mapping[str, Sequence[Path]]) -> None:
    """Each field of a Shar must have a file for every number from the first to the last, and as many as its cuts."""
    every_file = [file for files in fields.values() for file in files]
    first, last = min(map(_number, every_file)), max(map(_number, every_file))
    for field, files in fields.items():
        shar, numbers = f"the Shar in {(files or every_file)[0].parent}", set(map(_number, files))
        if (lost := next((number for number in range(first, last + 1) if number not in numbers), None)) is not None:
            raise InputError(
                f"{shar} lacks its shard {field}.{lost:06d}; {_FIX}, or list the files that you mean under shar_path."
            )
        # By name and not by number: sets that were merged into one folder may each have a shard 0.
        by_name: dict[str, Path] = {}
        for file in files:
            if (twin := by_name.setdefault(re.sub(r"\.(jsonl|tar).*", "", file.name), file)) != file:
                raise InputError(f"{twin} and {file} are the same shard; keep one, and move the rest away.")
        if len(files) != len(fields["cuts"]):
            raise InputError(
                f"{shar} has {len(files)} shards of {field}, and {len(fields['cuts'])} of cuts; copy it again."
            )
    if first > 0:
        warnings.warn(f"{every_file[0].parent} begins at shard {first}, so it may be part of a set.", stacklevel=1)


def check_shar_shard(files: Mapping[str, Any]) -> None:
    counts = {}
    for file in map(str, files.values()):
        with explained(f"cannot read {file}", _FIX):
            if file.endswith(".gz") and not is_remote(file) and not Path(file).stat().st_size:
                raise EOFError("it is empty")  # gzip would take it for a shard of no cuts
            counts[file] = sum(1 for _ in (TarIterator if ".tar" in Path(file).suffixes else LazyJsonlIterator)(file))
    fewest, most = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    if counts[fewest] < counts[most]:
        raise InputError(f"{fewest} holds {counts[fewest]:,} of the {counts[most]:,} cuts in {most}; {_FIX}.")


def tarred_parts(dataset: Any) -> list[Any]:
    """NeMo's own (not lhotse's) tarred datasets within `dataset`, which may chain or concatenate several."""
    if hasattr(dataset, "datasets"):
        return [part for member in dataset.datasets for part in tarred_parts(member)]
    return [dataset] if isinstance(dataset, IterableDataset) and hasattr(dataset, "manifest_processor") else []


def tars_of(dataset: Any) -> list[str]:
    """This rank's shards of one of NeMo's own tarred datasets, from its webdataset pipeline."""
    stages = [stage for member in vars(dataset).values() for stage in getattr(member, "pipeline", ())]
    return [url for stage in stages for url in getattr(stage, "urls", ())]


def recordings_in(tar: str) -> list[str]:
    """The names of the members with an audio header. A shard may also hold transcripts under the same names."""
    names = []
    with explained(f"cannot read {tar}", _FIX), open_best(tar, "rb") as raw, tarfile.open(None, "r|*", raw) as archive:
        for member in archive:
            if member.isfile() and (content := archive.extractfile(member)):
                with suppress(soundfile.SoundFileError):
                    soundfile.info(io.BytesIO(content.read()))
                    names.append(member.name)
    return names


def check_recordings(
    dataset: Any, contents: Sequence[tuple[str, list[str]]], manifests: Iterable[Any], *, every_row: bool = True
) -> None:
    """Compare the tar files of one of NeMo's own tarred datasets with its manifest.

    The user may name only some of the manifest's shards, but each that is named must be whole.

    Args:
        contents: each tar file that was read, with its `recordings_in`.
        manifests: read only to find the shard of a recording that is missing.
        every_row: whether the dataset must also give each of its rows exactly once.
    """
    listed = dataset.manifest_processor.collection.mapping  # what its filters leave
    found = Counter(Path(name).stem for _, names in contents for name in names)
    missing = {name for name in listed if name not in found and _SEGMENT_MARK.sub("", name) not in found}
    if every_row and (repeated := [name for name in listed if found[name] > 1]):
        raise InputError(f"the tar files hold {repeated[0]} more than once; name each once, or set use_lhotse=true.")
    if every_row and (segments := listed.keys() - found.keys() - missing):
        raise InputError(f"only lhotse reads a row such as {min(segments)}; set use_lhotse=true.")
    if missing:
        _check_named_shards(contents, missing, manifests, is_sample=len(contents) < len(tars_of(dataset)))
    if missing and every_row:
        share = f"{len(listed) - len(missing):,} of its {len(listed):,} recordings are read"
        warnings.warn(f"tarred_audio_filepaths names only some of the manifest's shards, so {share}.", stacklevel=1)


def name_of(cut: Any) -> str:
    """The cut's id, with its shard if it has one."""
    custom = getattr(cut, "custom", None) or {}
    shard = custom.get("tar_origin") or custom.get("shard_origin")
    return f"{cut.id} of {shard}" if shard else str(cut.id)


def _check_named_shards(
    contents: Sequence[tuple[str, list[str]]], missing: set[str], manifests: Iterable[Any], *, is_sample: bool
) -> None:
    """Raise unless each `missing` recording belongs to a shard that was not read.

    Args:
        is_sample: whether `contents` has only some of the dataset's tar files, as in a quick check.
    """
    shards_of = defaultdict(set)  # each manifest numbers its shards by itself, and two manifests may use one name
    for manifest in filter(Path.is_file, map(Path, manifests)):
        for row in (row for _, row in read_entries(manifest) if "shard_id" in row):
            shards_of[Path(row.get("audio_filepath", "")).stem].add((manifest, row["shard_id"]))
    if not is_sample and (unplaced := missing - shards_of.keys()):
        raise InputError(f"no tar file holds {min(unplaced)}, which has no shard_id; name every shard, and check each.")
    lost_from = {shard: name for name in sorted(missing, reverse=True) for shard in shards_of[name]}
    for tar, names in contents:
        shard_ids = {shard for name in names for shard in shards_of[Path(name).stem]}
        if lost := [lost_from[shard] for shard in shard_ids & lost_from.keys()]:
            raise InputError(f"{tar} lacks {min(lost)}, which its manifest lists; {_FIX}.")
        if not names or not (shard_ids or is_sample):
            raise InputError(f"{tar} holds no recording of its manifest; {_FIX}, or leave it out.")


def _check_tar(tar: str, rows: Iterable[dict[str, Any]], filters: list[DurationFilter]) -> None:
    def is_wanted(row: dict[str, Any]) -> bool:
        passes = row.get("duration") is None or all(each.d_min <= row["duration"] <= each.d_max for each in filters)
        return passes and not row.get("_skipme")

    with explained(f"cannot read the manifest of {tar}", _FIX):
        listed = {_SEGMENT_MARK.sub("", row["audio_filepath"]) for row in filter(is_wanted, rows)}
    if missing := listed.difference(recordings_in(tar)):
        raise InputError(f"{tar} lacks {len(missing):,} of its {len(listed):,} rows, such as {min(missing)}; {_FIX}.")


def _number(file: Path) -> int:
    return int(["0", *re.findall(r"\.(\d+)(?=\.)", file.name)][-1])


def _has_intact_end(file: str) -> bool:
    """False if the last 11 KiB are all zeros, or if a tar file lacks the 1 KiB of zeros that closes it."""
    with suppress(OSError), Path(file).open("rb") as stream:
        stream.seek(max(0, (size := stream.seek(0, io.SEEK_END)) - tarfile.RECORDSIZE - 2 * tarfile.BLOCKSIZE))
        tail = stream.read()
        is_closed = size % tarfile.BLOCKSIZE == 0 and not any(tail[-2 * tarfile.BLOCKSIZE :])
        return any(tail) and (is_closed or not file.endswith(".tar"))
    return False
