"""Compute dataset-wide feature statistics for streaming models.

Prints the `normalize: {fixed_mean, fixed_std}` block to put under `model.preprocessor`, so that the values travel
inside the .nemo file.
"""

import argparse
import itertools
import os
from pathlib import Path

from nemo_ext.cli.arguments import add_recipe_arguments, positive, split_words
from nemo_ext.errors import InputError
from nemo_ext.files import atomic_output, check_output
from nemo_ext.progress import progress
from nemo_ext.quiet_nemo import explained, import_nemo_quietly


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "manifest",
        nargs="?",
        metavar="MANIFEST",
        help="manifests, tarred or not, lhotse cuts or Shar folders (default: the recipe's model.train_ds)",
    )
    add_recipe_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, help="write the block to this YAML file instead of printing it")
    parser.add_argument("--workers", type=positive, default=os.cpu_count() or 1, help="threads (default: one a core)")


def run(args: argparse.Namespace) -> None:
    """Paths on the command line are read whole. Without any, the recipe's `train_ds` is read, with its filters."""
    import yaml

    from nemo_ext.cli.formats.datasets import speech_of
    from nemo_ext.cli.formats.recipes import load_recipe, section

    config, output = args.config, args.output
    given, overrides = split_words([args.manifest, *args.overrides] if args.manifest else args.overrides)
    inputs: list[Path] = []
    recipe = load_recipe(config, overrides, files_read=inputs)
    section(recipe, "model.preprocessor", config)  # a mistake there shows before the wait for NeMo
    speech = speech_of(recipe, config, given)
    if output:
        check_output(output, keeping=itertools.chain(inputs, speech.files()))
    # A first pass finds a bad last line before hours of work, and gives the progress bar its total.
    total = sum(1 for _ in progress(speech.utterances(), "Checking the manifest", unit=" lines")) or None

    import_nemo_quietly()
    import torch

    from nemo_ext.cli.clips import check_whole, clips_of
    from nemo_ext.cli.from_recipe import preprocessor_of
    from nemo_ext.cli.stats.moments import Moments, moments_of_each

    preprocessor = preprocessor_of(recipe, config, normalize=None, pad_to=0)
    check_whole(speech, filtered=not given)
    clips = clips_of(speech, preprocessor.featurizer.sample_rate, filtered=not given, sparing=output)
    threads, count, moments = torch.get_num_threads(), 0, Moments()
    torch.set_num_threads(1)  # the workers already fill the cores
    try:
        with explained(f"cannot compute the features of {speech.name}", f"check it, and the options in {config}"):
            parts = moments_of_each(clips, preprocessor, workers=args.workers)
            for part in progress(parts, "Computing features", total=total, unit=" utterances"):
                count, moments = count + 1, moments + part
    finally:
        torch.set_num_threads(threads)
    if moments.frames < 2:
        raise InputError(f"{speech.name} gives less than two frames of audio; a deviation needs more.")

    values = {"fixed_mean": moments.mean, "fixed_std": moments.deviation}
    block = {key: [float(f"{value:.9g}") for value in column] for key, column in values.items()}
    text = f"# {count} utterances, {moments.frames} frames\n"
    text += yaml.safe_dump({"normalize": block}, default_flow_style=None, width=110)
    if output:
        with atomic_output(output) as partial:
            partial.write_text(text, encoding="ascii")
    print(f"Wrote {output}." if output else text.rstrip())
