"""Drawing an utterance's features before and after augmentation."""

import random
from pathlib import Path

from nemo_ext.errors import InputError
from nemo_ext.plumbing.quiet_nemo import import_nemo_quietly


def preview(
    recording: Path, config: Path, overrides: list[str], output: Path, *, seed: int, offset: float, duration: float
) -> None:
    from omegaconf import OmegaConf

    from nemo_ext.formats.manifest import Utterance
    from nemo_ext.formats.recipes import load_recipe
    from nemo_ext.tools.plots import check_picture_path, plot_features

    check_picture_path(output)
    if not recording.is_file():
        raise InputError(f"there is no audio file {recording}.")
    if not (offset >= 0 and duration > 0):
        raise InputError("--offset must be 0 or more, and --duration above 0.")
    recipe = load_recipe(config, overrides)

    import_nemo_quietly()
    import torch

    from nemo_ext.tools.audio import load_audio
    from nemo_ext.tools.from_recipe import preprocessor_of, spec_augment_of

    preprocessor, augment = preprocessor_of(recipe, config), spec_augment_of(recipe, config)
    featurizer = preprocessor.featurizer
    channel = OmegaConf.select(recipe, "model.train_ds.channel_selector")
    audio = load_audio(Utterance(recording, duration, offset=offset), featurizer.sample_rate, channel)
    features, lengths = preprocessor(input_signal=audio[None], length=torch.tensor([len(audio)]))
    frames = int(lengths)
    if frames == 0:
        raise InputError(f"{recording} is shorter than one frame, so there is nothing to draw.")
    panels = {"Features" if augment else "Features (the recipe has no spec_augment)": features[0, :, :frames].numpy()}
    if augment:
        random.seed(seed)
        torch.manual_seed(seed)
        panels["After augmentation"] = augment(input_spec=features.clone(), length=lengths)[0, :, :frames].numpy()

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
