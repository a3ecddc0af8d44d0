"""Train a tiny EasyMagpieTTS to answer a hummed tone, with and without hearing the user. Downloads nothing."""

import argparse
import tempfile
from pathlib import Path

from nemo_ext.errors import InputError
from nemo_ext.quiet_nemo import quietly


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, help="a new or empty folder to keep the models, data and audio in")
    parser.add_argument("--seed", type=int, default=0, help="seeds the toy codec and the training (default: 0)")


def run(args: argparse.Namespace) -> None:
    output, seed = args.output, args.seed
    if output is None:
        with tempfile.TemporaryDirectory() as folder:
            _train_and_ask(Path(folder), seed)
        return
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output {output} exists and is not an empty folder; give a new name.")
    _train_and_ask(output, seed)
    print(f"\nThe trained model is {output / 'conditioned.nemo'}; listen to {output / 'conditioned'}/*.wav.")


def _train_and_ask(folder: Path, seed: int) -> None:
    from nemo_ext.cli.measuring.report import table

    try:
        from nemo_ext.cli.toys import dialogues
    except ModuleNotFoundError as error:
        raise InputError(f"{error}; run `pip install '.[tts]'` in nemo_ext's checkout.") from error

    tones = len(dialogues.TONES)
    print(f"The user hums one of {tones} tones and the agent must hum the next. The text never changes.", flush=True)
    with quietly():
        dialogues.write_task(folder, seed=seed)
        dialogues.write_raw_audio(folder / "raw", seed=seed)
    rows = []
    for name, hears_user in (("conditioned", True), ("unconditioned", False)):
        print(f"Training the {name} model...", flush=True)
        with quietly():
            model, loss = dialogues.train(folder, hears_user=hears_user, seed=seed)
            model.save_to(str(folder / f"{name}.nemo"))
            answers = dialogues.ask(model, folder / name)
        right = sum(answer.heard == dialogues.right_reply(answer.asked) for answer in answers)
        ended = sum(abs(answer.frames - dialogues.REPLY_FRAMES) <= 2 for answer in answers)
        rows.append((name, f"{loss:.3f}", f"{right} of {len(answers)}", f"{ended} of {len(answers)}"))
    print(f"\n{table(('Model', 'Validation loss', 'Right replies', 'Ended within 2 frames'), rows)}\n")
    print(f"Chance is 1 in {tones}. Each reply is judged by the pitch of the generated audio.")
