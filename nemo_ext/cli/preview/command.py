"""Drawing an utterance's features before and after augmentation."""

import math
import random
from pathlib import Path

from nemo_ext.errors import InputError
from nemo_ext.quiet_nemo import explained, import_nemo_quietly

_LONGER_THAN_ANY_RECORDING = 1e9


def preview(
    recording: Path, config: Path, overrides: list[str], output: Path, *, seed: int, offset: float, duration: float
) -> None:
    from nemo_ext.cli.formats.datasets import loading_options
    from nemo_ext.cli.formats.recipes import load_recipe, section
    from nemo_ext.cli.plots import check_picture_path, plot_features
    from nemo_ext.training.manifests.manifest import Utterance

    if not recording.is_file():
        raise InputError(f"there is no audio file {recording}.")
    if not (0 <= offset < math.inf and duration > 0):
        raise InputError("--offset must be 0 or more, and --duration above 0.")
    if not 0 <= seed < 2**64:
        raise InputError(f"--seed is {seed}; use a whole number from 0 to 2**64 - 1.")
    inputs = [recording]
    recipe = load_recipe(config, overrides, files_read=inputs)
    check_picture_path(output, keeping=inputs)
    train_ds = loading_options(recipe, config)
    for key in ("model.preprocessor", "model.spec_augment"):
        section(recipe, key, config)  # a mistake there shows before the wait for NeMo

    import_nemo_quietly()
    import torch

    from nemo_ext.cli.audio import load_audio, valid_features
    from nemo_ext.cli.from_recipe import preprocessor_of, spec_augment_of

    preprocessor, augment = preprocessor_of(recipe, config), spec_augment_of(recipe, config)
    featurizer = preprocessor.featurizer
    # A duration of 0 is NeMo's for the whole file.
    utterance = Utterance(recording, duration if duration < _LONGER_THAN_ANY_RECORDING else 0, offset=offset)
    audio = load_audio(utterance, featurizer.sample_rate, train_ds.get("channel_selector"))
    with explained(f"cannot compute the features of {recording}", f"check the options in {config}"):
        features = valid_features(preprocessor, audio, str(recording))
        frames = features.shape[1]
        if frames == 0:
            raise InputError(f"{recording} is shorter than one frame, so there is nothing to draw.")
        panels = {"Features" if augment else "Features (the recipe has no spec_augment)": features.numpy()}
        if augment:
            random.seed(seed)
            torch.manual_seed(seed)
            panels["After augmentation"] = augment(input_spec=features[None].clone(), length=torch.tensor([frames]))[
                0
            ].numpy()

    weights = featurizer.fb[0]
    centres = weights @ torch.linspace(0, featurizer.sample_rate / 2, weights.shape[1]) / weights.sum(1)
    plot_features(
        output,
        panels,
        title=recording.name,
        seconds=(offset, offset + frames * featurizer.hop_length / featurizer.sample_rate),
        hertz=centres.nan_to_num().cummax(0).values.numpy(),
        unit=("Normalized " if featurizer.normalize_kind else "")
        + ("log-mel" if featurizer.log else "mel")
        + " energy",
    )
    print(f"Wrote {output}.")
