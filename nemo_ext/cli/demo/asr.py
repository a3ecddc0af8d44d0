"""Train a small Conformer on spoken digits that are synthesised here, then save, restore and transcribe.

Prints the word error rate on held-out speech and the front end's speed-up over stock NeMo.
"""

import argparse
import tempfile
from pathlib import Path

from nemo_ext.cli._shared import import_nemo_quietly, positive
from nemo_ext.errors import InputError
from nemo_ext.files import check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--manifest", type=Path, help="train on your own speech; a tenth of it is held out")
    parser.add_argument("--utterances", type=positive, default=400, help="how many to use (default: %(default)s)")
    parser.add_argument("--epochs", type=positive, help="default: the recipe's, stopping after 100 seconds")
    parser.add_argument("-o", "--output", type=Path, metavar="MODEL.nemo", help="keep the trained model")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.data.manifest import read_manifest, sample_of
    from nemo_ext.data.synthetic_speech import write_corpus

    if args.output:
        check_output(args.output, keeping=[args.manifest])
    with tempfile.TemporaryDirectory() as folder:
        if args.manifest is None:
            print(f"Synthesising {args.utterances} utterances of spoken digits.", flush=True)
        manifest = args.manifest or write_corpus(Path(folder, "digits.json"), args.utterances)
        utterances = sample_of(read_manifest(manifest, need_text=True), args.utterances)
        if len(utterances) < 2 or not any(utterance.text.strip() for utterance in utterances):
            raise InputError("the demo needs at least two utterances with text: one to train on and one to hold out.")

        import_nemo_quietly()
        from nemo_ext.cli.demo._asr_steps import demonstrate

        demonstrate(utterances, Path(folder), args.epochs, args.output)
