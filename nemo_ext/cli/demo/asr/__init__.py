"""Train a small Conformer on spoken digits that are synthesised here: with stock NeMo, then with NEMO_EXT=1.

Prints the two loss curves, word error rates on held-out speech, times and memory, side by side.
"""

import argparse
import tempfile
from pathlib import Path

from nemo_ext.cli.arguments import positive
from nemo_ext.errors import InputError
from nemo_ext.files import check_output
from nemo_ext.quiet_nemo import import_nemo_quietly


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--manifest", type=Path, help="train on your own speech; a tenth of it is held out")
    parser.add_argument("--utterances", type=positive, default=400, help="how many to use (default: %(default)s)")
    parser.add_argument("--epochs", type=positive, help="default: the recipe's, stopping stock after 75 seconds")
    parser.add_argument("-o", "--output", type=Path, metavar="MODEL.nemo", help="keep the trained model")
    parser.add_argument("--plot", type=Path, nargs="?", const=Path("demo.png"), help="draw the loss curves (demo.png)")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.cli.plots import check_picture_path
    from nemo_ext.cli.toys.synthetic_speech import write_corpus
    from nemo_ext.training.manifests.manifest import read_manifest, sample_of

    manifest, count, output, plot = args.manifest, args.utterances, args.output, args.plot
    inputs = [manifest, *(utterance.audio for utterance in read_manifest(manifest))] if manifest else []
    if plot:
        check_picture_path(plot, keeping=inputs)
    if output:
        check_output(output, keeping=inputs)
    with tempfile.TemporaryDirectory() as folder:
        if manifest is None:
            print(f"Synthesising {count} utterances of spoken digits.", flush=True)
        manifest = manifest or write_corpus(Path(folder, "digits.json"), count)
        utterances = sample_of(read_manifest(manifest, need_text=True), count)
        if len(utterances) < 2 or not any(utterance.text.strip() for utterance in utterances):
            raise InputError("the demo needs at least two utterances with text: one to train on and one to hold out.")

        import_nemo_quietly()
        from nemo_ext.cli.demo.asr.training import train_and_transcribe

        train_and_transcribe(utterances, Path(folder), args.epochs, output, plot)
