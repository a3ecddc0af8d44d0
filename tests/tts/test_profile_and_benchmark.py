"""`profile` on a TTS recipe, and the counts that `bench emtts` rests on."""

import re

import pytest
import torch
from omegaconf import OmegaConf
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from nemo_ext.cli.bench.emtts import measure as emtts
from nemo_ext.cli.bench.emtts.counts import Demands, demands_of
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
    assert re.findall(r"\| (A \w+ \w+) +\| \d+ ms.*\| \d+ ms.*×", said) == ["A training step", "A validation batch"]
    assert float(re.search(r"differ by at most (\S+)", said)[1]) < 1e-5
    codec = build_model()._codec_model
    size = format_bytes(sum(tensor.nbytes for tensor in (*codec.parameters(), *codec.buffers())))
    assert f"`nemo-ext cache-codes` would free its {size} too" in said
    assert (tmp_path / "profile.png").stat().st_size > 0


def test_each_way_of_reading_a_tensor_counts_as_a_sync_and_a_view_allocates_nothing():
    values, mask = torch.arange(4.0), torch.ones(4, dtype=torch.bool)
    reads = (values[0].item, values.tolist, values.nonzero, lambda: values[mask], lambda: bool(mask.any()))
    assert [demands_of(read).host_syncs for read in reads] == [1] * 5
    assert demands_of(lambda: (values + 1).view(2, 2).mul_(2)) == Demands(host_syncs=0, bytes_allocated=16)


def test_flops_equal_torchs_count_of_the_same_attention_as_plain_products():
    weights = torch.ones(2, 3, 5, 4, requires_grad=True)

    def work():
        torch.nn.functional.scaled_dot_product_attention(
            weights, weights, weights @ weights.mT @ weights
        ).sum().backward()

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work()
    assert demands_of(work).flops == counter.get_total_flops()


@pytest.mark.slow
def test_counts_that_are_extrapolated_to_a_width_equal_those_made_at_it():
    arguments = single_turn_emtts.assets(), emtts.Shape(120, 1, 2, frames=6, context_frames=2), torch.device("cpu")
    counted = emtts.Subject(*arguments).work()
    for what, pair in emtts.work_at(*arguments).items():
        assert pair == pytest.approx(counted[what], rel=1e-3)
