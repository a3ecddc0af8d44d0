import re
import shlex

import pytest
import torch
from nemo.utils.trainer_utils import resolve_trainer_cfg

from nemo_ext.formats.manifest import read_manifest
from nemo_ext.formats.recipes import load_recipe
from nemo_ext.replacements import REPLACEMENTS
from nemo_ext.tools.profile.command import _as_override
from nemo_ext.tools.profile.measure import BUCKETING, FRONT_END, PREFETCH, STOCK, Profile, SetupTimings
from nemo_ext.tools.profile.step_clock import PHASES, TimedSteps
from nemo_ext.tools.profile.summary import advice
from tests.support.small_model import RECIPE, TINY, small_model

QUICK = ["--steps", 2, "--rounds", 1]


def row(output, name):
    return [cell.strip() for cell in re.search(rf"\| {name} +\|(.*)\|", output)[1].split("|")]


def test_a_recipe_is_profiled_in_every_phase_with_its_true_padding(nemo_ext, corpus, tmp_path):
    one_batch = [f"model.train_ds.manifest_filepath={corpus}", "model.train_ds.batch_size=24"]
    output = nemo_ext("profile", RECIPE, *TINY, *one_batch, "--steps", 1, "--rounds", 1, "--plot", tmp_path / "p.png")
    durations = [utterance.duration for utterance in read_manifest(corpus)]
    assert row(output, "padding") == [f"{1 - sum(durations) / (24 * max(durations)):.0%}"] * 3
    phases = [float(row(output, phase)[0]) for phase in PHASES]
    assert all(phases[1:]) and sum(phases) == pytest.approx(float(row(output, "whole step")[0]), abs=0.4)
    assert 0 < float(re.search(r"without dither: (\S+) raw", output)[1]) <= 2e-3
    assert "Prefetch would not help: with num_workers=0" in output
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_a_nemo_file_with_our_own_options_is_profiled_on_a_manifest(nemo_ext, corpus, tmp_path):
    small_model("+model.spec_augment.time_warp=5").save_to(tmp_path / "model.nemo")
    assert "give a manifest" in nemo_ext("profile", tmp_path / "model.nemo", status=2)
    output = nemo_ext("profile", tmp_path / "model.nemo", corpus, "+model.train_ds.num_workers=1", *QUICK)
    assert row(output, "ms a step") == [STOCK, FRONT_END, BUCKETING, PREFETCH]


def test_a_fine_tuning_recipe_brings_its_model(nemo_ext, corpus, tmp_path):
    small_model(fast=False).save_to(tmp_path / "model.nemo")
    (tmp_path / "tune.yaml").write_text(
        f"init_from_nemo_model: {tmp_path}/model.nemo\nmodel: {{train_ds: {{batch_size: 2}}}}"
    )
    assert "1 rounds of 2 steps" in nemo_ext("profile", tmp_path / "tune.yaml", "--manifest", corpus, *QUICK)


def run_of(*forward_seconds, front_end=0.0):
    return SetupTimings(
        [
            TimedSteps(dict.fromkeys(PHASES, 0.0) | {"forward": each, "front end": front_end}, 1, 100, 100)
            for each in forward_seconds
        ]
    )


@pytest.mark.parametrize("loads_its_model", [False, True])
def test_only_what_helped_in_every_round_is_offered_and_the_overrides_work(loads_its_model):
    runs = {
        STOCK: run_of(1, 1, front_end=0.2),
        FRONT_END: run_of(1, 1),
        BUCKETING: run_of(0.7, 0.8),
        PREFETCH: run_of(0.6, 0.81),
    }
    own = _as_override({"_target_": "nemo.collections.ext.SpecAugmentSchedule", "steps": [0, 9], "strengths": [0, 1]})
    profile = Profile(runs, {}, torch.device("cpu"), 16000, {})
    text = advice(
        profile,
        loads_its_model=loads_its_model,
        swapped=[each for each in REPLACEMENTS if each.by_default],
        kept_callbacks=[own],
    )
    assert "LengthBucketing helps: it saved 20.0% to 30.0%" in text and "Prefetch would not clearly help" in text
    assert "compare held-out loss" in text
    overrides = shlex.split(text.partition("Overrides to paste:")[2].replace("\\\n", ""))
    callbacks = resolve_trainer_cfg(load_recipe(RECIPE, overrides).trainer)["callbacks"]
    assert [type(each).__name__ for each in callbacks] == [
        "SpecAugmentSchedule",
        *["FastFrontEnd"] * loads_its_model,
        "LengthBucketing",
    ]
    assert ("model.preprocessor._target_=" in text) != loads_its_model
