"""The steps of `nemo-ext profile`."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from nemo_ext.callbacks.from_environment import VARIABLE
from nemo_ext.errors import InputError
from nemo_ext.plumbing.quiet_nemo import import_nemo_quietly
from nemo_ext.replacements import REPLACEMENTS

_MOST_UTTERANCES = 100_000


def profile_recipe(
    config: Path, overrides: list[str], manifest: Path | None, *, steps: int, rounds: int, plot: Path | None
) -> None:
    from omegaconf import OmegaConf

    from nemo_ext.formats.manifest import read_manifest, sample_of
    from nemo_ext.formats.recipes import load_recipe, section
    from nemo_ext.tools.plots import check_picture_path

    if plot:
        check_picture_path(plot)
    if overrides and "=" not in overrides[0] and overrides[0][:1] != "~" and not manifest:
        manifest = Path(overrides.pop(0))  # `profile model.nemo train.json`
    recipe = load_recipe(config, overrides)
    if manifest:
        OmegaConf.update(recipe, "model.train_ds.manifest_filepath", "given on the command line")
    manifests = [manifest] if manifest else _manifests(section(recipe, "model.train_ds", config), config)
    entries = (utterance for path in manifests for utterance in read_manifest(path, need_text=True))
    utterances = sample_of(entries, _MOST_UTTERANCES) if manifests else None
    callbacks = (section(recipe, "trainer", config) or {}).get("callbacks") or []

    os.environ.pop(VARIABLE, None)  # it would add our callbacks to the stock run
    import_nemo_quietly()
    from nemo_ext.measuring.report import hardware
    from nemo_ext.measuring.timing import keep_allocator_warm
    from nemo_ext.tools.profile.job import prepare_job
    from nemo_ext.tools.profile.measure import STOCK, measure
    from nemo_ext.tools.profile.summary import advice, parity, phase_table

    keep_allocator_warm()
    with tempfile.TemporaryDirectory() as folder:
        job = prepare_job(recipe, config, utterances, steps, Path(folder))
        profile = measure(job, steps=steps, rounds=rounds)
    steps = profile.runs[STOCK].passes[0].steps
    model = f"{type(job.model).__name__}, {job.model.num_weights / 1e6:.1f} M weights"
    print(f"{model}, {rounds} rounds of {steps} steps")
    print(f"{hardware(profile.device)}\n\n{phase_table(profile)}\n")
    print(f"{parity(profile)}\n")
    if plot:
        _plot(profile, plot, config.name)
    kept = [_as_override(callback) for callback in callbacks]
    swapped = [each for each in REPLACEMENTS if each.attribute in job.modules]
    print(advice(profile, loads_its_model=job.loads_its_model, swapped=swapped, kept_callbacks=kept))


def _manifests(train_ds: dict[str, Any] | None, origin: Path) -> list[str]:
    """Empty where the loader reads its audio from elsewhere, such as tar files."""
    from nemo_ext.tools.profile.job import OWN_DATA_SOURCES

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
    from nemo_ext.tools.plots import plot_step_times
    from nemo_ext.tools.profile.step_clock import PHASES

    phases = {
        label: {phase: 1e3 * run.seconds(phase) * profile.sample_rate / run.total("real_samples") for phase in PHASES}
        for label, run in profile.runs.items()
    }
    stock, *others = profile.runs.values()
    notes = ["", *(run.gain_over(stock).format("×") for run in others)]
    plot_step_times(path, phases, notes, f"Where the training time of {name} goes")
    print(f"Wrote {path}.\n")
