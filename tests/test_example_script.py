import runpy
import sys

import pytest
import torch
from nemo.collections.asr.models import ASRModel

from nemo_ext import FastSpecAugment, FusedMelPreprocessor
from tests.support.processes import ROOT, python
from tests.support.small_model import TINY
from tests.support.tiny_asr import build_model


@pytest.mark.slow
def test_the_script_trains_on_two_ranks_then_resumes_on_one(corpus, tmp_path):
    def train(*overrides):
        data = [f"model.{name}.manifest_filepath={corpus}" for name in ("train_ds", "validation_ds")]
        output = [f"exp_manager.exp_dir={tmp_path}", "exp_manager.resume_if_exists=true", "trainer.accelerator=cpu"]
        done = python(ROOT / "examples/asr/train.py", *TINY, *data, *output, *overrides, cwd=tmp_path)
        (last,) = tmp_path.rglob("*last.ckpt")
        return done.stdout + done.stderr, torch.load(last, weights_only=False)["global_step"]

    log, steps = train("trainer.devices=2", "trainer.strategy=ddp", "trainer.max_epochs=1")
    assert "log_mel on cpu runs on numba" in log and steps == 2
    log, steps = train("trainer.max_epochs=2")
    assert log.count("log_mel on cpu runs on numba") == 1 and steps == 2 + 3
    model = ASRModel.restore_from(next(tmp_path.rglob("conformer_ctc_small.nemo")))
    assert isinstance(model.preprocessor, FusedMelPreprocessor) and isinstance(model.spec_augmentation, FastSpecAugment)


def test_the_lora_script_runs_packed_and_saves_a_stock_model(corpus, tmp_path, monkeypatch):
    pytest.importorskip("peft")
    (base := build_model("ctc")).save_to(tmp_path / "base.nemo")
    words = [tmp_path / "base.nemo", corpus, tmp_path / "tuned.nemo", "--steps=2"]
    monkeypatch.setattr(sys, "argv", ["lora.py", *map(str, words)])
    monkeypatch.setenv("NEMO_EXT", "+encoder")
    runpy.run_path(str(ROOT / "examples/asr/lora.py"))
    tuned = ASRModel.restore_from(tmp_path / "tuned.nemo", map_location="cpu").state_dict()
    changed = {name.split(".")[-2] for name, weight in base.state_dict().items() if not weight.equal(tuned[name])}
    assert changed == {"linear_q", "linear_k", "linear_v", "linear_out"}
