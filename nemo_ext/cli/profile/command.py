"""The steps of `nemo-ext profile`."""

import dataclasses
import itertools
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from omegaconf import OmegaConf

from nemo_ext.cli.formats.archives import is_archive
from nemo_ext.cli.formats.datasets import Speech, speech_of
from nemo_ext.cli.formats.recipes import load_recipe
from nemo_ext.cli.plots import check_picture_path
from nemo_ext.cli.profile.emtts import is_emtts_recipe, profile_emtts
from nemo_ext.errors import InputError
from nemo_ext.files import from_home
from nemo_ext.progress import progress, say
from nemo_ext.quiet_nemo import explained, import_nemo_quietly
from nemo_ext.training.manifests.json_lines import read_entries
from nemo_ext.training.manifests.manifest import sample_of

_MOST_UTTERANCES = 100_000
# Options that a user sets for a run, and that a `.nemo` file may lack.
_RUN_OPTION = re.compile(
    r"((model\.)?train_ds\.(manifest_filepath|batch_size|batch_duration|num_workers|m(in|ax)_duration|text_field)"
    r"|trainer\.(precision|accelerator))="
)


def profile_recipe(
    config: Path,
    overrides: list[str],
    given: Sequence[str],
    *,
    steps: int,
    rounds: int,
    plot: Path | None,
    inference: bool = False,
) -> None:
    """`given` holds the paths of speech to use in place of the recipe's."""
    inputs: list[Path] = []
    is_saved = is_archive(from_home(config))
    overrides = _allow_new_run_options(overrides) if is_saved else overrides
    recipe, config = load_recipe(config, overrides, files_read=inputs), inputs[0]
    if is_emtts_recipe(recipe):
        if given or inference:
            raise InputError(f"{config} is profiled on its own train_ds; leave out the manifest and --inference.")
        if plot:
            check_picture_path(plot, keeping=inputs)
        profile_emtts(recipe, config, steps=steps, rounds=rounds, plot=plot)
        return
    speech = speech_of(recipe, config, given)
    if is_saved and speech.manifests:
        speech = _with_manifest_text_field(speech)
    if plot:
        check_picture_path(plot, keeping=itertools.chain(inputs, speech.files()))
    lines = progress(speech.utterances(need_text=not inference), "Reading the manifest", unit=" lines")
    utterances = sample_of(lines, _MOST_UTTERANCES)

    import_nemo_quietly()
    from nemo_ext.cli.clips import check_whole
    from nemo_ext.cli.measuring.report import hardware
    from nemo_ext.cli.profile import summary
    from nemo_ext.cli.profile.advice import advice
    from nemo_ext.cli.profile.inference import profile_inference
    from nemo_ext.cli.profile.job import prepare_job
    from nemo_ext.cli.profile.results import STOCK
    from nemo_ext.cli.profile.training import profile_training

    check_whole(speech, filtered=True, quick=True)
    with tempfile.TemporaryDirectory() as folder, explained(f"cannot profile {config}", "check its options"):
        say("Building the model")
        job = prepare_job(recipe, config, speech, utterances, steps, Path(folder))
        say("Trying each set-up once; the first run also compiles kernels")
        profile = (profile_inference if inference else profile_training)(job, steps=steps, rounds=rounds)
    model = f"{type(job.model).__name__}, {job.model.num_weights / 1e6:.1f} M weights, precision {profile.precision}"
    paragraphs = [
        f"{model}, {rounds} rounds of {profile.setups[STOCK].passes[0].steps} steps\n{hardware(profile.device)}",
        summary.phase_table(profile),
        "\n".join(job.notes + profile.notes),
        "\n".join(summary.verdicts(profile)),
        summary.overall(profile),
    ]
    print("\n\n".join(filter(None, paragraphs)), end="\n\n")
    if plot:
        summary.draw(
            profile, plot, f"Where the {'transcription' if inference else 'training'} time of {config.name} goes"
        )
        print(f"Wrote {plot}.\n")
    print(advice(profile, loads_its_model=job.loads_its_model, recipe=OmegaConf.to_container(recipe)))


def _allow_new_run_options(overrides: list[str]) -> list[str]:
    """Give each `_RUN_OPTION` Hydra's `++`. Any other missing key is still an error, since it may be misspelt."""
    return ["++" + each if _RUN_OPTION.match(each) else each for each in overrides]


def _with_manifest_text_field(speech: Speech) -> Speech:
    """A published model's `text_field` may be `answer`, where the user's manifest has only `text`."""
    field = speech.train_ds.get("text_field", "text")
    first = next((entry for file in speech.manifest_files() for _, entry in read_entries(file)), None)
    if not isinstance(first, dict) or field in first or "text" not in first:
        return speech
    return dataclasses.replace(speech, train_ds=speech.train_ds | {"text_field": "text"})
