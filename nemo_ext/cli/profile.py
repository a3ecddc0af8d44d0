"""Train your own ASR recipe for a few steps, stock and accelerated, and see what you would gain.

Shows where a step's time goes, the padding, peak memory, and the largest feature difference from stock on your audio.
Ends with the overrides to paste. It uses one device and writes no checkpoint.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from nemo_ext.callbacks.from_environment import VARIABLE
from nemo_ext.cli._shared import add_overrides, import_nemo_quietly, positive
from nemo_ext.errors import InputError

_MOST_UTTERANCES = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="a recipe in YAML, or a .nemo file")
    add_overrides(parser)
    parser.add_argument("--manifest", type=Path, help="the speech to train on (default: the recipe's model.train_ds)")
    parser.add_argument("--steps", type=positive, default=10, help="in each run (default: %(default)s)")
    parser.add_argument("--rounds", type=positive, default=3, help="runs of each set-up (default: %(default)s)")
    parser.add_argument("--plot", type=Path, nargs="?", const=Path("profile.png"), help="draw a chart (profile.png)")


def run(args: argparse.Namespace) -> None:
    from omegaconf import OmegaConf

    from nemo_ext.data.manifest import read_manifest, sample_of
    from nemo_ext.plots import check_picture_path
    from nemo_ext.recipes import load_recipe, section

    if args.plot:
        check_picture_path(args.plot)
    if args.overrides and "=" not in args.overrides[0] and args.overrides[0][:1] != "~" and not args.manifest:
        args.manifest = Path(args.overrides.pop(0))  # `profile model.nemo train.json`
    recipe = load_recipe(args.config, args.overrides)
    if args.manifest:
        OmegaConf.update(recipe, "model.train_ds.manifest_filepath", "given on the command line")
    manifests = (
        [args.manifest] if args.manifest else _manifests(section(recipe, "model.train_ds", args.config), args.config)
    )
    entries = (utterance for path in manifests for utterance in read_manifest(path, need_text=True))
    utterances = sample_of(entries, _MOST_UTTERANCES) if manifests else None
    callbacks = (section(recipe, "trainer", args.config) or {}).get("callbacks") or []

    os.environ.pop(VARIABLE, None)  # it would add our callbacks to the stock run
    import_nemo_quietly()
    from nemo_ext.bench.profile.job import prepare_job
    from nemo_ext.bench.profile.measure import STOCK, measure
    from nemo_ext.bench.profile.summary import advice, parity, phase_table
    from nemo_ext.bench.report import hardware
    from nemo_ext.bench.timing import keep_allocator_warm

    keep_allocator_warm()
    with tempfile.TemporaryDirectory() as folder:
        job = prepare_job(recipe, args.config, utterances, args.steps, Path(folder))
        profile = measure(job, steps=args.steps, rounds=args.rounds)
    steps = profile.runs[STOCK].passes[0].steps
    model = f"{type(job.model).__name__}, {job.model.num_weights / 1e6:.1f} M weights"
    print(f"{model}, {args.rounds} rounds of {steps} steps")
    print(f"{hardware(profile.device)}\n\n{phase_table(profile)}\n")
    print(f"{parity(profile)}\n")
    if args.plot:
        _plot(profile, args.plot, args.config.name)
    kept = [_as_override(callback) for callback in callbacks]
    augments = "spec_augmentation" in job.modules
    print(advice(profile, loads_its_model=job.loads_its_model, augments=augments, kept_callbacks=kept))


def _manifests(train_ds: dict[str, Any] | None, origin: Path) -> list[str]:
    """Empty where the loader reads its audio from elsewhere, such as tar files."""
    from nemo_ext.recipes import OWN_DATA_SOURCES

    if train_ds and any(train_ds.get(key) for key in OWN_DATA_SOURCES) and origin.suffix != ".nemo":
        return []
    paths = (train_ds or {}).get("manifest_filepath")
    if not paths or origin.suffix == ".nemo":
        raise InputError(f"{origin} names no speech to train on; give a manifest with --manifest.")
    # A list may hold [path, weight] pairs.
    return (
        paths.split(",") if isinstance(paths, str) else [each if isinstance(each, str) else each[0] for each in paths]
    )


def _as_override(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_as_override(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_as_override, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def _plot(profile: Any, path: Path, name: str) -> None:
    from nemo_ext.bench.profile.step_clock import PHASES
    from nemo_ext.plots import plot_step_times

    phases = {
        label: {phase: 1e3 * run.seconds(phase) * profile.sample_rate / run.total("real_samples") for phase in PHASES}
        for label, run in profile.runs.items()
    }
    stock, *others = profile.runs.values()
    notes = ["", *(run.gain_over(stock).format("×") for run in others)]
    plot_step_times(path, phases, notes, f"Where the training time of {name} goes")
    print(f"Wrote {path}.\n")
