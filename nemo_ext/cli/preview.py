"""Draw an utterance's features before and after the recipe's augmentation."""

import argparse
import random
from pathlib import Path

from nemo_ext.cli._shared import add_recipe_arguments, import_nemo_quietly
from nemo_ext.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", type=Path, metavar="AUDIO", help="WAV, FLAC, OGG or MP3, at any sample rate")
    add_recipe_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, default=Path("preview.png"), help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="of the masks (default: %(default)s)")
    parser.add_argument("--offset", type=float, default=0.0, help="seconds to skip (default: %(default)s)")
    parser.add_argument("--duration", type=float, default=30.0, help="the most seconds to draw (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    from omegaconf import OmegaConf

    from nemo_ext.data.manifest import Utterance
    from nemo_ext.plots import check_picture_path, plot_features
    from nemo_ext.recipes import load_recipe

    check_picture_path(args.output)
    if not args.audio.is_file():
        raise InputError(f"there is no audio file {args.audio}.")
    if not (args.offset >= 0 and args.duration > 0):
        raise InputError("--offset must be 0 or more, and --duration above 0.")
    recipe = load_recipe(args.config, args.overrides)

    import_nemo_quietly()
    import torch

    from nemo_ext.asr.audio import load_audio
    from nemo_ext.asr.from_recipe import preprocessor_of, spec_augment_of

    preprocessor, augment = preprocessor_of(recipe, args.config), spec_augment_of(recipe, args.config)
    featurizer = preprocessor.featurizer
    channel = OmegaConf.select(recipe, "model.train_ds.channel_selector")
    audio = load_audio(Utterance(args.audio, args.duration, offset=args.offset), featurizer.sample_rate, channel)
    features, lengths = preprocessor(input_signal=audio[None], length=torch.tensor([len(audio)]))
    frames = int(lengths)
    if frames == 0:
        raise InputError(f"{args.audio} is shorter than one frame, so there is nothing to draw.")
    panels = {"Features" if augment else "Features (the recipe has no spec_augment)": features[0, :, :frames].numpy()}
    if augment:
        random.seed(args.seed)
        torch.manual_seed(args.seed)
        panels["After augmentation"] = augment(input_spec=features.clone(), length=lengths)[0, :, :frames].numpy()

    weights = featurizer.fb[0]
    centres = weights @ torch.linspace(0, featurizer.sample_rate / 2, weights.shape[1]) / weights.sum(1)
    plot_features(
        args.output,
        panels,
        title=args.audio.name,
        seconds=(args.offset, args.offset + frames * featurizer.hop_length / featurizer.sample_rate),
        hertz=centres.nan_to_num().cummax(0).values.numpy(),
        unit=("Normalized " if featurizer.normalize_kind else "")
        + ("log-mel" if featurizer.log else "mel")
        + " energy",
    )
    print(f"Wrote {args.output}.")
