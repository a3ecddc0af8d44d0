"""Train a tiny EasyMagpieTTS to answer a hummed tone, with and without hearing the user. Downloads nothing."""

import argparse
import tempfile
from pathlib import Path

from nemo_ext.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, help="a new or empty folder to keep the models, data and audio in")
    parser.add_argument("--seed", type=int, default=0, help="seeds the toy codec and the training (default: 0)")


def run(args: argparse.Namespace) -> None:
    if args.output is None:
        with tempfile.TemporaryDirectory() as folder:
            _demonstrate(Path(folder), args.seed)
        return
    if args.output.exists() and (not args.output.is_dir() or any(args.output.iterdir())):
        raise InputError(f"--output {args.output} exists and is not an empty folder; give a new name.")
    _demonstrate(args.output, args.seed)
    print(f"\nThe trained model is {args.output / 'conditioned.nemo'}; listen to {args.output / 'conditioned'}/*.wav.")


def _demonstrate(folder: Path, seed: int) -> None:
    from nemo_ext.bench.report import table

    try:
        from nemo_ext.tts.toy import dialogues, training
        from nemo_ext.tts.toy.quiet import quietly
    except ModuleNotFoundError as error:
        raise InputError(f"{error}; run `pip install '.[tts]'` in nemo_ext's checkout.") from error

    tones = len(dialogues.TONES)
    print(f"The user hums one of {tones} tones and the agent must hum the next. The text never changes.", flush=True)
    with quietly():
        dialogues.write_task(folder, seed=seed)
    rows = []
    for name, hears_user in (("conditioned", True), ("unconditioned", False)):
        print(f"Training the {name} model...", flush=True)
        with quietly():
            model, loss = training.train(folder, hears_user=hears_user, seed=seed)
            model.save_to(str(folder / f"{name}.nemo"))
            answers = dialogues.ask(model, folder / name)
        right = sum(heard == dialogues.right_reply(asked) for asked, heard in answers)
        rows.append((name, f"{loss:.3f}", f"{right} of {len(answers)}"))
    print(f"\n{table(('Model', 'Validation loss', 'Right replies'), rows)}\n")
    print(f"Chance is 1 in {tones}. Each reply is judged by the pitch of the generated audio.")
