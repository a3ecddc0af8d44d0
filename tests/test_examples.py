"""The fine-tuning examples. `train.py` runs in training/test_everything_recipe.py."""

import runpy
import sys

import pytest
import torch
from nemo.collections.asr.models import ASRModel

from tests.support.logs import nemo_log
from tests.support.processes import ROOT
from tests.support.tiny_asr import build_model
from tests.switch.jobs import our_modules, the_variable, turned_on


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Runs a script whose last argument is the model that it writes, and restores that model."""
    monkeypatch.chdir(tmp_path)
    for variable in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # so that what a script sets is undone
        monkeypatch.setenv(variable, "0")

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments), "tuned.nemo"])
        runpy.run_path(str(ROOT / "examples/asr" / script), run_name="__main__")
        return ASRModel.restore_from("tuned.nemo", map_location="cpu")

    return run


@pytest.mark.slow
def test_fine_tuning_under_the_switch_saves_the_model_that_stock_would(corpus, run_example):
    (base := build_model("ctc")).save_to("base.nemo")
    arguments = ["finetune.py", "--epochs=1", "--workers=0", "base.nemo", corpus, corpus]
    stock = run_example(*arguments)
    with the_variable(), nemo_log() as lines:
        switched = run_example(*arguments)
    assert {"front_end", "encoder"} <= turned_on("\n".join(lines))
    assert not our_modules(switched)

    def update(model):
        return torch.cat([(weight - base.get_parameter(name)).flatten() for name, weight in model.named_parameters()])

    # Adam takes a whole step in a direction whose gradient is only rounding noise, such as the keys' bias.
    assert torch.cosine_similarity(update(switched), update(stock), dim=0) > 0.99


def test_the_lora_script_changes_only_the_attention_weights(corpus, run_example, monkeypatch):
    pytest.importorskip("peft")
    (base := build_model("ctc")).save_to("base.nemo")
    monkeypatch.setenv("NEMO_EXT", "+encoder")
    tuned = run_example("lora.py", "--steps=2", "base.nemo", corpus).state_dict()
    changed = {name.split(".")[-2] for name, weight in base.state_dict().items() if not weight.equal(tuned[name])}
    assert changed == {"linear_q", "linear_k", "linear_v", "linear_out"}
