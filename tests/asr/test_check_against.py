"""The comparison with stock that comes before a swap, and the cases in which no swap is the same maths."""

import random
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
from nemo.collections.asr.modules import AudioToMFCCPreprocessor, SpectrogramAugmentation

from nemo_ext import FastSpecAugment, FusedMelPreprocessor
from tests.support.parity import AUTO, fused, stock
from tests.support.recipes import ASR, PREPROCESSORS, SPEC_AUGMENTS
from tests.support.slow_targets import slow_in_the_interpreter

target = slow_in_the_interpreter()

LEGACY = {"use_vectorized_spec_augment": False}
UNUSUAL = [
    {"normalize": "all_features", "exact_pad": True},
    {"normalize": {"fixed_mean": [-8.0] * 80, "fixed_std": [0.1] * 80}},
    {"log": False, "normalize": None, "mel_norm": None},
    {"features": 256},
    {"frame_splicing": 3, "pad_value": -torch.inf},
    {"log_zero_guard_type": "clamp", "log_zero_guard_value": 1.0},
]


@pytest.mark.filterwarnings("ignore:.*filters")
@pytest.mark.parametrize("recipe", [*PREPROCESSORS.values(), *(ASR | changes for changes in UNUSUAL)])
def test_no_front_end_raises_a_false_alarm(recipe):
    theirs = stock(recipe).train()
    assert FusedMelPreprocessor.why_no_gain(theirs, None) is None
    FusedMelPreprocessor.replacing(theirs, recipe).check_against(theirs)


@pytest.mark.parametrize("cast", ["both before", "both after", "ours", "stock"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_no_cast_raises_a_false_alarm(cast, dtype):
    theirs = stock().to(dtype) if cast == "both before" else stock()
    ours = FusedMelPreprocessor.replacing(theirs, ASR)
    for module in {"both after": (ours, theirs), "ours": (ours,), "stock": (theirs,)}.get(cast, ()):
        module.to(dtype)
    ours.check_against(theirs)


def test_no_ambient_precision_raises_a_false_alarm(target):
    ours, theirs = fused(target), stock()
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast(target.device), torch.inference_mode():
            ours.check_against(theirs)
            masks = SPEC_AUGMENTS["titanet"]
            augment = FastSpecAugment(**masks, backend=target.backend)
            augment.check_against(SpectrogramAugmentation(**masks), torch.device(target.device))
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "changes",
    [{"preemph": 0.95}, {"window": "hamming"}, {"pad_to": 16}, {"pad_value": 1}, {"normalize": None}, {"lowfreq": 5}],
    ids=str,
)
def test_another_front_end_is_noticed(changes):
    with pytest.raises(AssertionError, match="stock's"):
        fused(AUTO, **changes).check_against(stock())


@pytest.mark.parametrize("mode", [{}, LEGACY], ids=["default", "legacy"])
@pytest.mark.parametrize("name", SPEC_AUGMENTS)
def test_no_spec_augment_raises_a_false_alarm(name, mode):
    options = SPEC_AUGMENTS[name] | mode
    FastSpecAugment(**options, inplace=True).check_against(SpectrogramAugmentation(**options))


@pytest.mark.parametrize("changes", [{"freq_width": 26}, {"time_masks": 9}, {"mask_value": 1}, LEGACY], ids=str)
def test_other_masks_are_noticed(changes):
    options = SPEC_AUGMENTS["conformer"]
    with pytest.raises(AssertionError, match="cells differ"):
        FastSpecAugment(**options | changes).check_against(SpectrogramAugmentation(**options))


def test_the_checks_leave_generators_and_modes_as_they_were():
    rngs = [random.Random(seed) for seed in range(4)]
    masks, narrowband = SPEC_AUGMENTS["marblenet"], {"nb_augmentation_prob": 0.5}
    pairs = [
        (FastSpecAugment(**masks, rng=rngs[0]), SpectrogramAugmentation(**masks, rng=rngs[1])),
        (fused(**narrowband, rng=rngs[2]).train(), stock(**narrowband, rng=rngs[3]).train()),
    ]

    def states():
        return [rng.getstate() for rng in (*rngs, random)], torch.get_rng_state().tolist()

    before = states()
    for ours, theirs in pairs:
        ours.check_against(theirs)
        assert all(module.training for module in (*ours.modules(), *theirs.modules()))
    assert states() == before
    assert pairs[0][0].sampler.rng is rngs[0] and pairs[0][1].spec_cutout._rng is rngs[1]


@pytest.mark.parametrize(("name", "value"), [("use_grads", True), ("nb_augmentation_prob", 0.5), ("pad_to", "max")])
def test_a_front_end_that_ours_would_change_is_named(name, value):
    theirs = stock()
    setattr(theirs.featurizer, name, value)
    assert name in FusedMelPreprocessor.why_no_gain(theirs, None)


def test_true_half_precision_is_a_reason_until_stocks_window_has_been_rounded():
    model = pl.LightningModule()
    model.trainer = pl.Trainer(precision="bf16-true", accelerator="cpu", logger=False)
    assert "bf16-true" in FusedMelPreprocessor.why_no_gain(stock(), model)
    assert FusedMelPreprocessor.why_no_gain(stock().bfloat16(), model) is None


@pytest.mark.parametrize(
    ("changes", "preprocessor", "reason"),
    [
        ({}, stock, None),
        ({}, fused, None),
        ({"mask_value": -5}, lambda: stock(pad_value=-5), None),
        ({"mask_value": -5}, stock, "padding"),
        ({}, AudioToMFCCPreprocessor, "padding"),
        ({}, lambda: torch.nn.Conv1d(1, 1, 1), "gradient"),
        ({"rect_masks": 1}, stock, "generator"),
        (LEGACY, stock, "generator"),
    ],
)
def test_masks_that_ours_would_change_are_named(changes, preprocessor, reason):
    theirs = SpectrogramAugmentation(**SPEC_AUGMENTS["conformer"] | changes)
    found = FastSpecAugment.why_no_gain(theirs, SimpleNamespace(preprocessor=preprocessor()))
    assert found is None if reason is None else reason in found
