"""The small Conformer that `batching`, `prefetch` and `kernels` train."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from nemo.collections.asr.models import EncDecCTCModel
from omegaconf import OmegaConf
from torch import Tensor

from nemo_ext.cli.bench.kernels.contenders import MASK_RECIPE
from nemo_ext.cli.convert.config import to_stock
from nemo_ext.cli.formats.recipes import load_recipe, section
from nemo_ext.cli.toys.synthetic_speech import write_corpus
from nemo_ext.files import recipe_path
from nemo_ext.training.manifests.manifest import Utterance, read_manifest

_RECIPE = "asr/conformer_ctc_small.yaml"
_SYNTHETIC_UTTERANCES = 200


def utterances_of(manifest: Path | None, folder: Path) -> list[Utterance]:
    """Those of `manifest`, or without one, spoken digits synthesised in `folder`."""
    manifest = manifest or write_corpus(folder / "digits.json", _SYNTHETIC_UTTERANCES, max_words=8)
    return list(read_manifest(manifest, need_text=True))


def small_recipe(train: Path, held_out: Path) -> Any:
    """The recipe on these manifests. It has our front end: stock's is slow on padding, and would flatter bucketing."""
    recipe: Any = OmegaConf.load(recipe_path(_RECIPE))
    recipe.model.train_ds.manifest_filepath = str(train)
    recipe.model.validation_ds.manifest_filepath = str(held_out)
    return recipe


def stock_model(encoder: dict[str, int]) -> EncDecCTCModel:
    """The recipe's model with stock's modules and no data. `encoder` overrides its sizes."""
    recipe = load_recipe(path := recipe_path(_RECIPE), ["~model.train_ds", "~model.validation_ds", "~model.optim"])
    recipe.model.merge_with({"encoder": encoder, "spec_augment": MASK_RECIPE})
    return EncDecCTCModel(OmegaConf.create(to_stock(section(recipe, "model", path) or {})))


def training_step(model: EncDecCTCModel, **adamw: Any) -> Callable[[Sequence[Tensor]], None]:
    """Forward, backward and update on a batch, with no Trainer around them to add to the time."""
    optimizer = torch.optim.AdamW(model.train().parameters(), **adamw)

    def step(batch: Sequence[Tensor]) -> None:
        audio, audio_lengths, tokens, token_lengths = batch
        log_probs, frames, _ = model(input_signal=audio, input_signal_length=audio_lengths)
        model.loss(log_probs=log_probs, targets=tokens, input_lengths=frames, target_lengths=token_lengths).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
