"""The forms that the input may have: NeMo manifests, lhotse cuts, and Shar in one folder or in NVIDIA's several."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from lhotse import CutSet
from lhotse.cut import Cut
from lhotse.cut.set import deserialize_cut
from lhotse.shar.readers import LazySharIterator
from nemo.collections.common.data.lhotse.cutset import resolve_relative_paths

from nemo_ext.cli.cache_codes.entries import CutEntry, Entry, ManifestEntry
from nemo_ext.errors import InputError
from nemo_ext.files import SHAR_CUTS, open_binary
from nemo_ext.progress import progress
from nemo_ext.quiet_nemo import explained
from nemo_ext.training.manifests.json_lines import MAX_ENTRY_CHARACTERS
from nemo_ext.training.manifests.manifest import read_manifest
from nemo_ext.training.manifests.shards import check_numbers, check_shar_shard, shar_fields

_AUDIO_FOLDERS = ("target_audio", "context_audio")  # Each is named for the field that it fills.
_CODES_FOLDERS = ("target_codes", "context_codes")  # Existing codes, which the new ones replace.


def read_entries(sources: list[Path]) -> Iterator[Entry]:
    rows = 0  # Counted across manifests, so that each cut has its own id.
    for source in sources:
        if source.is_dir() or _holds_cuts(source):
            yield from _cut_entries(source)
        else:
            for utterance in read_manifest(source, need_text=True, skip_marked=True):
                yield ManifestEntry(utterance, rows, source)
                rows += 1


def count_entries(sources: list[Path]) -> int:
    """Count the entries. This also finds a damaged shard, or a malformed entry in a file, before any is encoded."""
    files = [source for source in sources if not source.is_dir()]
    count = sum(1 for _ in progress(read_entries(files), "Checking the entries", unit="cut"))
    for folder in filter(Path.is_dir, sources):
        fields = _shar_fields(folder)
        check_numbers(fields)
        for files in progress(LazySharIterator(fields).shards, "Checking that the shards are whole", unit="shard"):
            check_shar_shard(files)
        count += sum(1 for _ in CutSet.from_shar(fields={"cuts": fields["cuts"]}))
    return count


def _cut_entries(source: Path) -> Iterator[CutEntry]:
    cuts = iter(CutSet.from_shar(fields=_shar_fields(source)) if source.is_dir() else _cuts_in_file(source))
    for number in itertools.count(1):
        with explained(f"{source}: cannot read cut number {number}", "export it again"):
            if (cut := next(cuts, None)) is None:
                return
            entry = CutEntry(cut)
        yield entry


def _cuts_in_file(path: Path) -> Iterator[Cut]:
    """Unlike lhotse's own reader, this skips blank lines."""
    with open_binary(path) as lines:
        for line in filter(bytes.strip, lines):
            yield resolve_relative_paths(deserialize_cut(json.loads(line)), str(path.absolute()))


def _shar_fields(folder: Path) -> dict[str, list[Path]]:
    """Each field's shards. NVIDIA's layout may be given by its root, or by a folder of cuts in it."""
    cuts_folder = folder / "cuts" if (folder / "cuts").is_dir() else folder
    if not any(cuts_folder.glob(SHAR_CUTS)):
        raise InputError(f"{folder} holds no cuts.*.jsonl.gz; give a Shar folder, a NeMo manifest or lhotse cuts.")
    fields = shar_fields(cuts_folder)
    root = folder if cuts_folder != folder else folder.resolve().parent
    if cuts_folder != folder or (fields.keys() == {"cuts"} and (root / _AUDIO_FOLDERS[0]).is_dir()):
        fields |= {name: sorted((root / name).glob("[!.]*.tar*")) for name in _AUDIO_FOLDERS if (root / name).is_dir()}
        _refuse_unknown_folders(root)
    else:
        _refuse_unknown_folders(folder, known=())
    return fields


def _refuse_unknown_folders(root: Path, known: tuple[str, ...] = (*_AUDIO_FOLDERS, *_CODES_FOLDERS)) -> None:
    for folder in filter(Path.is_dir, root.iterdir()):
        if folder.name not in known and any(folder.glob("*.tar")) and not any(folder.glob(SHAR_CUTS)):
            raise InputError(
                f"{folder} holds shards that cache-codes would not read. Its layouts are one folder, or cuts/ beside "
                f"{'/ and '.join(_AUDIO_FOLDERS)}/; rename that folder, or move it away."
            )


def _holds_cuts(path: Path) -> bool:
    try:
        with open_binary(path) as stream:
            lines = iter(lambda: stream.readline(100 * MAX_ENTRY_CHARACTERS), b"")
            first = json.loads(next(filter(bytes.strip, lines), b""))
    except (OSError, ValueError, RecursionError):
        return False  # The manifest reader will say what is wrong.
    return isinstance(first, dict) and str(first.get("type")).endswith("Cut")
