"""Train a character CTC model from a recipe. Nothing here imports nemo_ext: the recipe's `_target_` lines do the work.

    python examples/asr/train.py model.train_ds.manifest_filepath=train.json \
        model.validation_ds.manifest_filepath=dev.json
"""

import lightning.pytorch as pl
from nemo.collections.asr.models import EncDecCTCModel
from nemo.core.config import hydra_runner
from nemo.utils.exp_manager import exp_manager
from nemo.utils.trainer_utils import resolve_trainer_cfg
from omegaconf import DictConfig


@hydra_runner(config_path="../../conf/asr", config_name="conformer_ctc_small")
def train(recipe: DictConfig) -> None:
    if "seed" in recipe:
        pl.seed_everything(recipe.seed, workers=True)
    trainer = pl.Trainer(**resolve_trainer_cfg(recipe.trainer))
    exp_manager(trainer, recipe.get("exp_manager"))
    trainer.fit(EncDecCTCModel(recipe.model, trainer))


if __name__ == "__main__":
    train()
