"""The steps of `nemo-ext cache-codes`."""

import hashlib
from pathlib import Path

from nemo_ext.errors import InputError
from nemo_ext.formats.files import open_binary
from nemo_ext.plumbing.quiet_nemo import import_nemo_quietly
from nemo_ext.tools.cache_codes.output import check_folder, chunks, resumable_output


def cache_codes(
    source: Path,
    output: Path,
    codec: Path,
    *,
    shard_size: int,
    batch_duration: int | None,
    volume_norm: bool,
    device: str | None,
) -> None:
    if not source.exists():
        raise InputError(f"{source} does not exist; give a NeMo manifest, lhotse cuts, or a Shar folder.")
    check_folder(output)
    with open_binary(codec) as stream:
        settings = f"{hashlib.file_digest(stream, 'sha256').hexdigest()} {volume_norm}"
    import_nemo_quietly()
    from tqdm import tqdm

    from nemo_ext.measuring.device import chosen_device
    from nemo_ext.tools.cache_codes.encoder import Encoder
    from nemo_ext.tools.cache_codes.entries import count_entries, read_entries

    total, kept = count_entries(source), 0
    encoder = Encoder(codec, chosen_device(device), batch_duration=batch_duration, volume_norm=volume_norm)
    description = f"Encoding on {encoder.device}"
    with resumable_output(output) as shar, tqdm(total=total, unit="cut", desc=description) as progress:
        for entries in chunks(read_entries(source), shard_size):
            receipt = hashlib.sha256(ascii([settings, *(entry.identity for entry in entries)]).encode()).hexdigest()
            if shar.keep_next(receipt):
                kept += len(entries)
                progress.update(len(entries))
            else:
                shar.write_next(encoder.with_codes(entries, progress.update), receipt)
    resumed = f", {kept:,} of them from an earlier run" if kept else ""
    print(f"Wrote {total:,} cuts to {output}{resumed}. Give that folder as a recipe's shar_path.")
