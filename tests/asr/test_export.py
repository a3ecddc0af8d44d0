import pytest
import torch

from nemo_ext import FastSpecAugment, FusedNormalizer
from tests.support.parity import assert_within, exported, fused, stock_with_bounds
from tests.support.recipes import ASR, PREPROCESSORS
from tests.support.signals import speech

RECIPES = {name: PREPROCESSORS[name] for name in ("conformer-ctc", "citrinet", "sortformer", "aligner")} | {
    "others": ASR | {"normalize": "all_features", "exact_pad": True, "window_size": 0.0201}
}


@pytest.mark.parametrize("suffix", [".onnx", ".ts"])
@pytest.mark.parametrize("name", RECIPES)
def test_the_exported_front_end_matches_stock_at_any_batch_and_length(tmp_path, name, suffix):
    recipe = RECIPES[name]
    run = exported(fused(recipe=recipe), tmp_path / f"front_end{suffix}")
    for texts in (["one"], ["seven three nine zero six six", "two", "five eight"]):
        batch = speech(texts, recipe["sample_rate"])
        assert_within(run(*batch), stock_with_bounds(recipe, *batch))


def test_fixed_statistics_travel_in_the_onnx_file(tmp_path):
    run = exported(fused(normalize={"fixed_mean": [-8.0] * 80, "fixed_std": [2.0] * 80}), tmp_path / "front_end.onnx")
    raw, frames, bounds = stock_with_bounds(ASR | {"normalize": None, "pad_value": -8}, *speech())
    assert_within(run(*speech()), ((raw + 8) / 2, frames, bounds))


@pytest.mark.parametrize("build", [fused, lambda: fused().featurizer, FusedNormalizer, FastSpecAugment])
def test_scripting_is_refused_in_one_line_that_names_the_way_that_works(build):
    module = build()
    for each in (module, torch.nn.Sequential(module)):
        with pytest.raises(
            ValueError, match=rf"^torch.jit.script cannot compile {type(module).__name__}.*jit.trace.*$"
        ):
            torch.jit.script(each)
