"""The comparison with stock that comes before a swap, and the cases in which no swap is the same maths."""

import pytest
import torch
from nemo.collections.asr.modules import SpectrogramAugmentation
from nemo.collections.asr.parts.preprocessing import features

from nemo_ext import FastSpecAugment, FusedMelPreprocessor
from tests.support.parity import stock
from tests.support.recipes import ASR, PREPROCESSORS, SPEC_AUGMENTS
from tests.support.slow_targets import slow_in_the_interpreter

target = slow_in_the_interpreter()

UNUSUAL = [
    {"normalize": "all_features", "exact_pad": True},
    {"normalize": {"fixed_mean": [-8.0] * 80, "fixed_std": [0.1] * 80}},
    {"log": False, "normalize": None, "mel_norm": None},
    {"features": 256},
    {"frame_splicing": 3, "pad_value": -torch.inf},
    {"log_zero_guard_type": "clamp", "log_zero_guard_value": 1.0},
]


def verdict(module, backend="auto", device="cpu"):
    """What the switch would say of it."""
    (FastSpecAugment if isinstance(module, SpectrogramAugmentation) else FusedMelPreprocessor).take_over(module)
    module.set_options({"backend": backend})
    return module.guard.unsupported_reason(module) or module.guard.mismatch(torch.device(device), backward=False)


@pytest.mark.filterwarnings("ignore:.*filters")
@pytest.mark.parametrize("recipe", [*PREPROCESSORS.values(), *(ASR | changes for changes in UNUSUAL)])
def test_no_front_end_raises_a_false_alarm(recipe):
    assert verdict(stock(recipe).train()) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_no_cast_raises_a_false_alarm(dtype):
    assert verdict(stock().to(dtype)) is None


def test_no_ambient_precision_raises_a_false_alarm(target):
    modules = stock().to(target.device), SpectrogramAugmentation(**SPEC_AUGMENTS["titanet"])
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast(target.device), torch.inference_mode():
            assert [verdict(module, *target) for module in modules] == [None, None]
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")


def test_a_nemo_that_normalizes_in_another_way_is_noticed(monkeypatch):
    monkeypatch.setattr(features, "CONSTANT", 0.1)
    assert "differs from stock's" in verdict(stock())


@pytest.mark.parametrize("name", SPEC_AUGMENTS)
def test_no_spec_augment_raises_a_false_alarm(name):
    assert verdict(SpectrogramAugmentation(**SPEC_AUGMENTS[name] | {"rect_masks": 0, "mask_value": -5})) is None


def test_the_checks_leave_generators_and_modes_as_they_were():
    modules, before = (SpectrogramAugmentation(2, 2), stock().train()), torch.get_rng_state()
    assert [verdict(module) for module in modules] == [None, None]
    assert all(part.training for module in modules for part in module.modules())
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize(("name", "value"), [("use_grads", True), ("nb_augmentation_prob", 0.5), ("pad_to", "max")])
def test_a_front_end_that_ours_would_change_is_named(name, value):
    setattr((theirs := stock()).featurizer, name, value)
    assert name in verdict(theirs)


@pytest.mark.parametrize("changes", [{"rect_masks": 1}, {"use_vectorized_spec_augment": False}], ids=str)
def test_masks_that_ours_would_change_are_named(changes):
    assert "generator of its own" in verdict(SpectrogramAugmentation(**SPEC_AUGMENTS["conformer"] | changes))
