"""Encode speech with an audio codec once, and write the lhotse Shar that the TTS recipes train on.

Caches each target, context and user turn. Run the same command again after a kill, and it carries on.
"""

import argparse
import hashlib
from pathlib import Path

from nemo_ext.cli.arguments import positive
from nemo_ext.cli.cache_codes.output import check_folder, chunks, resumable_output
from nemo_ext.errors import InputError
from nemo_ext.files import expand_paths, open_binary
from nemo_ext.progress import progress, say
from nemo_ext.quiet_nemo import import_nemo_quietly


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input", type=Path, metavar="INPUT", help="NeMo manifests, lhotse cuts or Shar folders: a or a,b"
    )
    parser.add_argument("output", type=Path, metavar="OUTPUT", help="a new or empty folder")
    parser.add_argument("--codec", type=Path, required=True, help="the .nemo file that model.codecmodel_path names")
    parser.add_argument("--shard-size", type=positive, default=1000, help="cuts in a shard (default: %(default)s)")
    parser.add_argument(
        "--batch-duration", type=positive, help="seconds of audio in a batch (default: 100, or one recording on a CPU)"
    )
    parser.add_argument(
        "--no-volume-norm", action="store_true", help="keep the volume, as a recipe with volume_norm: false does"
    )
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def run(args: argparse.Namespace) -> None:
    source, output, codec, volume_norm = args.input, args.output, args.codec, not args.no_volume_norm
    sources = expand_paths(source)
    if absent := [path for path in sources if not path.exists()]:
        raise InputError(f"{absent[0]} does not exist; give a NeMo manifest, lhotse cuts, or a Shar folder.")
    check_folder(output)
    with open_binary(codec) as stream:
        settings = f"{hashlib.file_digest(stream, 'sha256').hexdigest()} {volume_norm}"
    say("Loading NeMo and the codec")
    import_nemo_quietly()
    from nemo_ext.cli.cache_codes.encoder import Encoder
    from nemo_ext.cli.cache_codes.sources import count_entries, read_entries
    from nemo_ext.cli.measuring.device import chosen_device

    if not (total := count_entries(sources)):
        raise InputError(f"{source} holds no cuts; give a NeMo manifest, lhotse cuts, or a Shar folder.")
    encoder = Encoder(codec, chosen_device(args.device), batch_duration=args.batch_duration, volume_norm=volume_norm)
    written = kept = 0
    with (
        resumable_output(output) as shar,
        progress(None, f"Encoding on {encoder.device}", total=total, unit="cut") as bar,
    ):
        for entries in chunks(read_entries(sources), args.shard_size):
            receipt = hashlib.sha256(ascii([settings, *(entry.identity for entry in entries)]).encode()).hexdigest()
            if shar.keep_next(receipt):
                kept += len(entries)
                bar.update(len(entries))
            else:
                cuts = encoder.with_codes(entries, bar.update)
                shar.write_next(cuts, receipt)
                written += len(cuts)
        if written + kept != total:
            raise InputError(f"{source} listed {total:,} cuts, and then gave {written + kept:,}; run this again.")
    earlier = f", and kept {kept:,} from an earlier run" if kept else ""
    print(f"Wrote {written:,} cuts to {output}{earlier}. Give that folder as a recipe's shar_path.")
