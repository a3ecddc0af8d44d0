"""The project's small Conformer recipe as a model in this process."""

import lightning.pytorch as pl
import torch
from nemo.collections.asr.models import EncDecCTCModel
from omegaconf import OmegaConf

from nemo_ext.cli.formats.recipes import load_recipe
from nemo_ext.files import recipe_path

RECIPE = recipe_path("asr/conformer_ctc_small.yaml")
TINY = ["model.encoder.n_layers=1", "model.encoder.d_model=32", "model.encoder.subsampling_conv_channels=8"]
STOCK = [
    "model.preprocessor._target_=nemo.collections.asr.modules.AudioToMelSpectrogramPreprocessor",
    "model.spec_augment._target_=nemo.collections.asr.modules.SpectrogramAugmentation",
]


def small_model(*overrides, fast=True, manifest=None, trainer=None):
    """The same initial weights every time."""
    data = [f"model.train_ds.manifest_filepath={manifest}"] if manifest else ["~model.train_ds"]
    recipe = load_recipe(RECIPE, [*TINY, "~model.validation_ds", *data, *([] if fast else STOCK), *overrides])
    torch.manual_seed(0)
    return EncDecCTCModel(OmegaConf.create(OmegaConf.to_container(recipe.model, resolve=True)), trainer)


def quiet_trainer(*callbacks, **options):
    silent = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(accelerator="cpu", callbacks=list(callbacks), limit_val_batches=0, **silent, **options)


class Losses(pl.Callback):
    def __init__(self):
        self.values = []

    def on_before_backward(self, trainer, pl_module, loss):
        self.values.append(loss.item())
