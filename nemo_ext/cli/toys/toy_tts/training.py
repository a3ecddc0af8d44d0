"""Training the tiny recipe on the toy dialogue task."""

from pathlib import Path

from lightning.pytorch import Trainer, seed_everything

from nemo_ext.cli.toys.toy_tts.models import tiny_recipe
from nemo_ext.tts.model import OffloadedEasyMagpieTTSModel


def train(folder: Path, *, hears_user: bool, seed: int = 0) -> tuple[OffloadedEasyMagpieTTSModel, float]:
    """Train on what `write_task` left in `folder`. Returns the model, in eval mode, and its validation loss."""
    recipe = tiny_recipe(folder)
    recipe.model.condition_on_user_speech = hears_user
    seed_everything(seed, verbose=False)
    trainer = Trainer(**recipe.trainer, default_root_dir=folder, enable_progress_bar=False, enable_model_summary=False)
    model = OffloadedEasyMagpieTTSModel(recipe.model, trainer)
    trainer.fit(model)
    return model.eval(), float(trainer.callback_metrics["val_loss"])
