"""The steps of `nemo-ext profile`."""

import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path

from omegaconf import OmegaConf

from nemo_ext.cli.formats.archives import is_archive
from nemo_ext.cli.formats.datasets import speech_of
from nemo_ext.cli.formats.recipes import load_recipe
from nemo_ext.cli.plots import check_picture_path
from nemo_ext.cli.profile.emtts import is_emtts_recipe, profile_emtts
from nemo_ext.cli.profile.published import allow_new_run_options, with_manifest_text_field
from nemo_ext.errors import InputError
from nemo_ext.files import from_home
from nemo_ext.progress import progress, say
from nemo_ext.quiet_nemo import explained, import_nemo_quietly
from nemo_ext.training.manifests.manifest import sample_of

_MOST_UTTERANCES = 100_000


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
    """`given` names the speech, in place of the recipe's."""
    inputs: list[Path] = []
    is_saved = is_archive(from_home(config))
    overrides = allow_new_run_options(overrides) if is_saved else overrides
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
        speech = with_manifest_text_field(speech)
    if plot:
        check_picture_path(plot, keeping=itertools.chain(inputs, speech.files()))
    lines = progress(speech.utterances(need_text=not inference), "Reading the manifest", unit=" lines")
    utterances = sample_of(lines, _MOST_UTTERANCES)

    import_nemo_quietly()
    from nemo_ext.cli.clips import check_whole
    from nemo_ext.cli.measuring.report import hardware
    from nemo_ext.cli.measuring.timing import keep_allocator_warm
    from nemo_ext.cli.profile import summary
    from nemo_ext.cli.profile.advice import advice
    from nemo_ext.cli.profile.inference import profile_inference
    from nemo_ext.cli.profile.job import prepare_job
    from nemo_ext.cli.profile.results import STOCK
    from nemo_ext.cli.profile.training import profile_training

    check_whole(speech, filtered=True, quick=True)
    keep_allocator_warm()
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
