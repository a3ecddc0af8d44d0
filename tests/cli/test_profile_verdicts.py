"""From a profile's numbers to its words, and from a model's steps to those numbers."""

import re
import shlex

import pytest
import torch
from omegaconf import OmegaConf

from nemo_ext.cli.formats.recipes import load_recipe
from nemo_ext.cli.profile import rounds, step_clock, summary
from nemo_ext.cli.profile.advice import advice
from nemo_ext.cli.profile.results import Gain, Profile, Setup
from nemo_ext.cli.profile.step_clock import OTHER, TRAINING_PHASES, StepClock, TimedSteps
from tests.support.small_model import RECIPE


def setup_of(*encoder_seconds, front_end=0.0, samples=100):
    return Setup([TimedSteps({"encoder": each, "front end": front_end}, 1, samples, 200) for each in encoder_seconds])


def profile_of(**setups):
    return Profile(setups, TRAINING_PHASES, torch.device("cpu"))


STEADY = {"stock": setup_of(1, 1, 1), "front_end": setup_of(0.9, 0.9, 0.9)}


def test_the_interval_is_students_over_the_rounds():
    # The residuals are 0.1, 0 and -0.1, so the margin is 2.920 * 0.1 / sqrt(3).
    assert str(Gain.of([2.1, 2.0, 1.9], [1, 1, 1])) == "2.00× (1.83 to 2.17)"
    assert Gain.of([9], [1]).verdict == "makes no clear difference"


def test_a_faster_part_in_a_slower_step_does_not_help():
    profile = profile_of(stock=setup_of(0.9, 0.9, 0.9, front_end=0.1), front_end=setup_of(1.0, 1.04, 1.08))
    assert re.search(r"speed over previous \| +\| 0.96×", summary.phase_table(profile))
    assert summary.verdicts(profile)[0].startswith("front_end makes no clear difference: 0.96×")
    assert "front end went from 100.0 to 0.0 ms" in summary.verdicts(profile)[0]


def test_a_slower_step_is_not_blamed_on_a_feature_whose_own_part_gained():
    profile = profile_of(stock=setup_of(0.9, 0.9, front_end=0.1), front_end=setup_of(1.2, 1.2))
    assert re.match(r"front_end makes no clear difference: 0.83×.*lay elsewhere", summary.verdicts(profile)[0])
    assert "NEMO_EXT=1\n" in advice(profile, loads_its_model=False, recipe={"model": {}})


def test_a_feature_that_helps_is_not_contradicted_by_a_noisy_whole():
    profile = profile_of(stock=setup_of(1, 3), front_end=setup_of(1.5, 1.5), encoder=setup_of(1, 1))
    assert summary.verdicts(profile)[1].startswith("encoder helps") and "no clear" not in summary.overall(profile)


def test_bucketing_is_compared_for_as_much_audio_and_flagged():
    profile = profile_of(stock=setup_of(1, 1), bucketing=setup_of(1, 1, samples=200))
    assert re.search(r"whole step +\| 1000.0 +\| 500.0", table := summary.phase_table(profile))
    assert "+ bucketing*" in table and "* Its batches differ" in table


@pytest.mark.parametrize(
    ("setups", "line"),
    [
        ({"encoder": setup_of(0.8, 0.9, 1.1), "bucketing": setup_of(0.7, 1.0, 1.0)}, "1"),
        ({"encoder": setup_of(1.2, 1.2, 1.2)}, "-encoder"),
        ({"encoder": setup_of(1.2, 1.2, 1.2), "bucketing": setup_of(0.5, 0.5, 0.5)}, "-encoder,+bucketing"),
    ],
)
def test_the_switch_drops_what_was_slower_and_adds_bucketing_if_faster(setups, line):
    text = advice(profile_of(**STEADY, **setups), loads_its_model=False, recipe={"model": {}})
    assert f"\n  NEMO_EXT={line}\n" in text and ("held-out loss" in text) == ("bucketing" in line)
    assert ("model.encoder._target_=" in text) == ("encoder" not in line)


def test_the_overrides_keep_the_recipes_own_callbacks(tmp_path):
    own = {"_target_": "a.B", "only": r"encoder\.layers\.\d+", "odd": ["\t", r"\${name}", "${name}", float("inf")]}
    recipe = OmegaConf.merge(OmegaConf.load(RECIPE), {"trainer": {"callbacks": [own | {"a:b,c": "it's"}]}})
    OmegaConf.save(recipe, tmp_path / "c.yaml")
    profile = profile_of(**STEADY, encoder=setup_of(0.5, 0.5, 0.5), prefetch=setup_of(0.4, 0.4, 0.4))
    text = advice(profile, loads_its_model=False, recipe=OmegaConf.to_container(recipe))
    pasted = load_recipe(tmp_path / "c.yaml", shlex.split(text.partition("as overrides:")[2].replace("\\\n", "")))
    expected = [own | {"a:b,c": "it's"}, {"_target_": "nemo.collections.ext.Prefetch"}]
    assert OmegaConf.to_container(pasted.trainer.callbacks) == expected
    assert pasted.model.encoder._target_ == "nemo.collections.ext.PackedConformerEncoder"


def test_callbacks_that_hydra_cannot_restate_are_never_replaced():
    recipe = {"model": {}, "trainer": {"callbacks": [{"_target_": "a.B", "names": {"язык": 1}}]}}
    text = advice(profile_of(**STEADY, prefetch=setup_of(0.4, 0.4, 0.4)), loads_its_model=False, recipe=recipe)
    assert "trainer.callbacks=" not in text and text.endswith("  - _target_: nemo.collections.ext.Prefetch")


def test_peaks_are_measured_before_the_allocator_is_warmed_and_times_after_a_pass_that_fills_it(monkeypatch):
    events = []
    monkeypatch.setattr(rounds, "keep_allocator_warm", lambda: events.append("warm"))
    rehearse, run = (lambda *_: events.append("peak")), (lambda _: events.append("run") or len(events))
    setups = rounds.run_rounds(["encoder"], rehearse=rehearse, run=run, rounds=1, device=torch.device("cpu"))
    assert events == ["peak", "peak", "warm", "run", "run", "run"]
    assert [setup.passes for setup in setups.values()] == [[5], [6]]


def test_each_module_is_charged_its_forward_and_its_backward(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(step_clock, "perf_counter", lambda: now[0])

    def spend(seconds):
        now[0] += seconds

    class Part(torch.nn.Module):
        def __init__(self, seconds, then=None):
            super().__init__()
            self.seconds, self.then = seconds, then or (lambda input_signal: input_signal)

        def forward(self, input_signal, length=None):
            spend(self.seconds)
            inner = input_signal * 2
            inner.register_hook(lambda _: spend(2 * self.seconds))
            return self.then(input_signal=inner * 2)

    model = torch.nn.Module()
    model.preprocessor, model.encoder, model.loss = Part(1), Part(10), Part(100)
    model.joint = Part(1000, then=model.loss)  # as with `fuse_loss_wer`
    clock = StepClock(torch.device("cpu"))
    with clock.watching(model):
        clock.enter(OTHER)
        features = model.preprocessor(input_signal=torch.ones(3, requires_grad=True), length=torch.tensor([2]))
        (model.joint(model.encoder(features)) * 1).sum().backward()
        clock.enter(None)
    assert clock.result.seconds == {"front end": 3, "encoder": 30, "loss": 300, "decoder and joint": 3000, OTHER: 0}
