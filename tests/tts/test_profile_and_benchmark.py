"""`profile` on a TTS recipe, and the counts that `bench emtts` rests on."""

import re

import pytest
import torch
from omegaconf import OmegaConf

from nemo_ext.cli.bench.emtts import measure as emtts
from nemo_ext.cli.formats.recipes import load_recipe
from nemo_ext.cli.profile.emtts import is_emtts_recipe, profile_emtts
from nemo_ext.errors import InputError
from nemo_ext.files import recipe_path
from nemo_ext.ops.activation_budget import format_bytes
from tests.support import single_turn_emtts
from tests.support.tiny_emtts import assets, build_model
from tests.tts.conversations import conversation, write_shar

TINY = recipe_path("tts/tiny.yaml")


def test_a_recipe_is_recognised_before_its_blanks_are_filled():
    recipes = {path: is_emtts_recipe(load_recipe(path)) for path in TINY.parents[1].rglob("*.yaml")}
    assert {path for path, is_emtts in recipes.items() if is_emtts} == set(TINY.parent.iterdir())
    with pytest.raises(InputError, match="codecmodel_path"):
        profile_emtts(load_recipe(path := recipe_path("tts/single_turn.yaml")), path, steps=1, rounds=1, plot=None)


@pytest.mark.slow
def test_profile_times_both_kinds_of_step_and_weighs_the_frozen_models(tmp_path, capsys):
    shar = write_shar(tmp_path, [conversation(tmp_path, name=f"talk{index}") for index in range(8)])
    recipe = load_recipe(TINY, [f"assets={assets()}", "model.run_val_inference=false", "trainer.accelerator=cpu"])
    for name in ("train_ds", "validation_ds"):
        OmegaConf.update(recipe, f"model.{name}.dataset", {"shar_path": shar, "batch_size": 2, "shuffle": False})
    profile_emtts(recipe, TINY, steps=2, rounds=1, plot=tmp_path / "profile.png")
    said = capsys.readouterr().out
    assert re.findall(r"\| (A \w+ \w+) +\| [\d.,]+ +\| [\d.,]+ +\| \S+× +\| (.*?) +\|", said) == [
        ("A training step", "makes no clear difference"),  # One round can show no more.
        ("A validation batch", "makes no clear difference"),
    ]
    assert float(re.search(r"differ by at most (\S+)", said)[1]) < 1e-5
    codec = build_model()._codec_model
    size = format_bytes(sum(tensor.nbytes for tensor in (*codec.parameters(), *codec.buffers())))
    assert f"`nemo-ext cache-codes` would free its {size} too" in said
    assert (tmp_path / "profile.png").stat().st_size > 0


@pytest.mark.slow
def test_counts_that_are_extrapolated_to_a_width_equal_those_made_at_it():
    arguments = single_turn_emtts.assets(), emtts.Shape(120, 1, 2, frames=6, context_frames=2), torch.device("cpu")
    counted = emtts.Subject(*arguments).work()
    for what, pair in emtts.work_at(*arguments).items():
        assert pair == pytest.approx(counted[what], rel=1e-3)
