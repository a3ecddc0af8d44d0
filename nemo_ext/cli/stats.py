"""Compute dataset-wide feature statistics for streaming models.

Prints the `normalize: {fixed_mean, fixed_std}` block to put under `model.preprocessor`, so that the values travel
inside the .nemo file.
"""

import argparse
import os
import sys
from pathlib import Path

from nemo_ext.cli._shared import add_recipe_arguments, import_nemo_quietly, positive
from nemo_ext.errors import InputError
from nemo_ext.files import atomic_output, check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("manifest", type=Path, metavar="MANIFEST", help="JSON lines or a JSON array, plain or gzipped")
    add_recipe_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, help="write the block to this YAML file instead of printing it")
    parser.add_argument("--workers", type=positive, default=os.cpu_count() or 1, help="threads (default: one a core)")


def run(args: argparse.Namespace) -> None:
    import yaml
    from omegaconf import OmegaConf
    from tqdm import tqdm

    from nemo_ext.data.manifest import read_manifest
    from nemo_ext.recipes import load_recipe

    if args.output:
        check_output(args.output, keeping=[args.manifest, args.config])
    recipe = load_recipe(args.config, args.overrides)
    # A first pass finds a bad last line before hours of work, and gives the progress bar its total.
    count = sum(1 for _ in read_manifest(args.manifest))

    import_nemo_quietly()
    import torch

    from nemo_ext.asr.from_recipe import preprocessor_of
    from nemo_ext.asr.statistics import Moments, moments_of_each

    preprocessor = preprocessor_of(recipe, args.config, normalize=None, pad_to=0)
    channel = OmegaConf.select(recipe, "model.train_ds.channel_selector")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the workers already fill the cores
    try:
        each = moments_of_each(
            read_manifest(args.manifest), preprocessor, workers=args.workers, channel_selector=channel
        )
        moments = sum(tqdm(each, total=count, unit="utterance", file=sys.stderr, leave=False), Moments())
    finally:
        torch.set_num_threads(threads)
    if moments.frames < 2:
        raise InputError(f"{args.manifest} holds less than two frames of audio; a deviation needs more.")

    values = {"fixed_mean": moments.mean, "fixed_std": moments.deviation}
    block = {key: [float(f"{value:.9g}") for value in column] for key, column in values.items()}
    text = f"# {count} utterances, {moments.frames} frames\n"
    text += yaml.safe_dump({"normalize": block}, default_flow_style=None, width=110)
    if args.output:
        with atomic_output(args.output) as partial:
            partial.write_text(text, encoding="ascii")
    print(f"Wrote {args.output}." if args.output else text.rstrip())
