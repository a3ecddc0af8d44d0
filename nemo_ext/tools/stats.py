"""Dataset-wide feature statistics, as a `normalize` block."""

import sys
from pathlib import Path

from nemo_ext.errors import InputError
from nemo_ext.formats.files import atomic_output, check_output
from nemo_ext.plumbing.quiet_nemo import import_nemo_quietly


def write_statistics(manifest: Path, config: Path, overrides: list[str], output: Path | None, workers: int) -> None:
    import yaml
    from omegaconf import OmegaConf
    from tqdm import tqdm

    from nemo_ext.formats.manifest import read_manifest
    from nemo_ext.formats.recipes import load_recipe

    if output:
        check_output(output, keeping=[manifest, config])
    recipe = load_recipe(config, overrides)
    # A first pass finds a bad last line before hours of work, and gives the progress bar its total.
    count = sum(1 for _ in read_manifest(manifest))

    import_nemo_quietly()
    import torch

    from nemo_ext.tools.from_recipe import preprocessor_of
    from nemo_ext.tools.moments import Moments, moments_of_each

    preprocessor = preprocessor_of(recipe, config, normalize=None, pad_to=0)
    channel = OmegaConf.select(recipe, "model.train_ds.channel_selector")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the workers already fill the cores
    try:
        each = moments_of_each(read_manifest(manifest), preprocessor, workers=workers, channel_selector=channel)
        moments = sum(tqdm(each, total=count, unit="utterance", file=sys.stderr, leave=False), Moments())
    finally:
        torch.set_num_threads(threads)
    if moments.frames < 2:
        raise InputError(f"{manifest} holds less than two frames of audio; a deviation needs more.")

    values = {"fixed_mean": moments.mean, "fixed_std": moments.deviation}
    block = {key: [float(f"{value:.9g}") for value in column] for key, column in values.items()}
    text = f"# {count} utterances, {moments.frames} frames\n"
    text += yaml.safe_dump({"normalize": block}, default_flow_style=None, width=110)
    if output:
        with atomic_output(output) as partial:
            partial.write_text(text, encoding="ascii")
    print(f"Wrote {output}." if output else text.rstrip())
