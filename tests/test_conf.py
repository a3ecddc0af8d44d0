import lightning.pytorch as pl
import pytest
from nemo.collections.asr.models import EncDecCTCModel
from nemo.utils.trainer_utils import resolve_trainer_cfg

from nemo_ext import FusedMelPreprocessor
from nemo_ext.cli.formats.recipes import load_recipe
from tests.support.processes import ROOT

CONF = ROOT / "conf"


@pytest.mark.parametrize("path", sorted(CONF.glob("asr/*")), ids=lambda path: path.name)
def test_an_asr_recipe_builds_its_trainer_and_model(path, corpus):
    recipe = load_recipe(path, [f"model.{name}.manifest_filepath={corpus}" for name in ("train_ds", "validation_ds")])
    model = EncDecCTCModel(recipe.model, pl.Trainer(**resolve_trainer_cfg(recipe.trainer)))
    assert isinstance(model.preprocessor, FusedMelPreprocessor)
    assert len(model.train_dataloader().dataset) == 24


def test_no_recipe_goes_unbuilt():
    """The TTS recipes need a codec, so tests/tts/test_demo_and_recipes.py builds them."""
    others = {path.relative_to(CONF).as_posix() for path in CONF.rglob("*.*") if path.parent.name != "asr"}
    assert others == {"tts/easy_magpietts.yaml", "tts/single_turn.yaml", "tts/tiny.yaml"}
