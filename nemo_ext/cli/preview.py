"""Draw an utterance's features before and after the recipe's augmentation."""

import argparse
import math
import random
from pathlib import Path

from nemo_ext.cli.arguments import add_recipe_arguments
from nemo_ext.errors import InputError
from nemo_ext.quiet_nemo import explained, import_nemo_quietly

_LONGER_THAN_ANY_RECORDING = 1e9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", type=Path, metavar="AUDIO", help="WAV, FLAC, OGG or MP3, at any sample rate")
    add_recipe_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, default=Path("preview.png"), help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="of the masks (default: %(default)s)")
    parser.add_argument("--offset", type=float, default=0.0, help="seconds to skip (default: %(default)s)")
    parser.add_argument("--duration", type=float, default=30.0, help="the most seconds to draw (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.cli.formats.datasets import loading_options
    from nemo_ext.cli.formats.recipes import load_recipe, section
    from nemo_ext.cli.plots import check_picture_path, plot_features
    from nemo_ext.training.manifests.manifest import Utterance

    recording, config, offset, duration = args.audio, args.config, args.offset, args.duration
    if not recording.is_file():
        raise InputError(f"there is no audio file {recording}.")
    if not (0 <= offset < math.inf and duration > 0):
        raise InputError("--offset must be 0 or more, and --duration above 0.")
    if not 0 <= args.seed < 2**64:
        raise InputError(f"--seed is {args.seed}; use a whole number from 0 to 2**64 - 1.")
    inputs = [recording]
    recipe = load_recipe(config, args.overrides, files_read=inputs)
    check_picture_path(args.output, keeping=inputs)
    train_ds = loading_options(recipe, config)
    for key in ("model.preprocessor", "model.spec_augment"):
        section(recipe, key, config)  # a mistake there shows before the wait for NeMo

    import_nemo_quietly()
    import torch

    from nemo_ext.cli.audio import load_audio, valid_features
    from nemo_ext.cli.from_recipe import preprocessor_of, spec_augment_of

    preprocessor, augment = preprocessor_of(recipe, config), spec_augment_of(recipe, config)
    featurizer = preprocessor.featurizer
    # To NeMo, a duration of 0 means the whole file.
    utterance = Utterance(recording, duration if duration < _LONGER_THAN_ANY_RECORDING else 0, offset=offset)
    audio = load_audio(utterance, featurizer.sample_rate, train_ds.get("channel_selector"))
    with explained(f"cannot compute the features of {recording}", f"check the options in {config}"):
        features = valid_features(preprocessor, audio, str(recording))
        frames = features.shape[1]
        if frames == 0:
            raise InputError(f"{recording} is shorter than one frame, so there is nothing to draw.")
        panels = {"Features" if augment else "Features (the recipe has no spec_augment)": features.numpy()}
        if augment:
            random.seed(args.seed)
            torch.manual_seed(args.seed)
            augmented = augment(input_spec=features[None].clone(), length=torch.tensor([frames]))
            panels["After augmentation"] = augmented[0].numpy()

    weights = featurizer.fb[0]
    centres = weights @ torch.linspace(0, featurizer.sample_rate / 2, weights.shape[1]) / weights.sum(1)
    unit = "log-mel energy" if featurizer.log else "mel energy"
    plot_features(
        args.output,
        panels,
        title=recording.name,
        seconds=(offset, offset + frames * featurizer.hop_length / featurizer.sample_rate),
        hertz=centres.nan_to_num().cummax(0).values.numpy(),
        unit=f"Normalized {unit}" if featurizer.normalize_kind else unit,
    )
    print(f"Wrote {args.output}.")
