"""The small Conformer that the data benchmarks train.

Every contender gets the recipe's fused front end. Stock's is slow on padding, which would flatter bucketing.
"""

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from nemo_ext.cli.toys.synthetic_speech import write_corpus
from nemo_ext.files import recipe_path
from nemo_ext.training.manifests.manifest import Utterance, read_manifest

_SYNTHETIC_UTTERANCES = 200


def utterances_of(manifest: Path | None, folder: Path) -> list[Utterance]:
    """Those of `manifest`, or without one, spoken digits synthesised in `folder`."""
    manifest = manifest or write_corpus(folder / "digits.json", _SYNTHETIC_UTTERANCES, max_words=8)
    return list(read_manifest(manifest, need_text=True))


def small_recipe(train: Path, held_out: Path) -> Any:
    recipe: Any = OmegaConf.load(recipe_path("asr/conformer_ctc_small.yaml"))
    recipe.model.train_ds.manifest_filepath = str(train)
    recipe.model.validation_ds.manifest_filepath = str(held_out)
    return recipe
