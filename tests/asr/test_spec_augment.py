import copy
import pickle
import random

import lightning.pytorch as pl
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from nemo.collections.asr.modules import SpectrogramAugmentation

from nemo_ext import FastSpecAugment
from tests.support.parity import assert_same_masks
from tests.support.recipes import SPEC_AUGMENTS
from tests.support.signals import noise, valid_cells
from tests.support.slow_targets import slow_in_the_interpreter

target = slow_in_the_interpreter()

LEGACY = {"use_vectorized_spec_augment": False}
EVERY_KIND = SPEC_AUGMENTS["marblenet"]


def augment(target, features, lengths, **options):
    module = FastSpecAugment(**options, backend=target.backend)
    return module(input_spec=features.to(target.device), length=torch.as_tensor(lengths).to(target.device)).cpu()


@pytest.mark.parametrize("mode", [{}, LEGACY], ids=["default", "legacy"])
@pytest.mark.parametrize("name", SPEC_AUGMENTS)
def test_every_recipe_masks_the_cells_that_stock_masks(target, name, mode):
    assert_same_masks(target, SPEC_AUGMENTS[name] | mode, noise(3, 64, 128), torch.tensor([128, 70, 9]))


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    recipe=st.fixed_dictionaries(
        {
            "freq_masks": st.integers(0, 3),
            "time_masks": st.integers(0, 5),
            "freq_width": st.integers(0, 16),
            "time_width": st.integers(0, 400) | st.floats(0, 1),
            "rect_masks": st.integers(0, 2),
            "rect_freq": st.integers(0, 16),
            "rect_time": st.integers(0, 300),
            "use_vectorized_spec_augment": st.booleans(),
        }
    ),
    lengths=st.lists(st.integers(0, 300), min_size=1, max_size=3),
    seed=st.integers(0, 2**31),
    inplace=st.booleans(),
)
def test_any_options_and_lengths_mask_the_cells_that_stock_masks(target, recipe, lengths, seed, inplace):
    assert_same_masks(target, recipe, noise(len(lengths), 16, 300), torch.tensor(lengths), seed=seed, inplace=inplace)


def test_frequency_masks_wider_than_the_bins_match_stocks_default(target):
    assert_same_masks(target, {"freq_masks": 2, "freq_width": 27}, noise(8, 13, 20), torch.full((8,), 20))


@pytest.mark.parametrize("generator", [random.Random, type("Subclass", (random.Random,), {"random": lambda self: 0.5})])
def test_legacy_mode_is_stocks_old_loop(target, generator):
    features, lengths = noise(4, 32, 100), torch.full((4,), 100)
    expected = SpectrogramAugmentation(**EVERY_KIND, **LEGACY, rng=generator(3))(
        input_spec=features.clone(), length=lengths
    )
    assert torch.equal(augment(target, features, lengths, **EVERY_KIND, legacy_mode=True, rng=generator(3)), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_dtypes_get_the_same_masks_and_reach_odd_frames_above_256(target, dtype):
    masks = []
    for each in (torch.float32, dtype):
        torch.manual_seed(0)
        masks.append(augment(target, torch.ones(2, 4, 3000, dtype=each), [3000] * 2, time_masks=30, time_width=4) == 0)
    assert torch.equal(*masks)
    onsets = (masks[1][:, 0].int().diff() == 1).nonzero()[:, 1] + 1
    assert (onsets[onsets > 2048] % 2 == 1).any()


@pytest.mark.parametrize(
    ("options", "fitted"),
    [
        ({"rect_masks": 2, "rect_time": 120, "rect_freq": 50}, {"rect_time": 112, "rect_freq": 13}),
        ({"freq_masks": 1, "freq_width": 27, **LEGACY}, {"freq_width": 13}),
    ],
)
def test_limits_larger_than_the_features_are_clipped_to_fit(target, options, fitted):
    features, lengths = noise(4, 13, 112), torch.full((4,), 112)
    expected = SpectrogramAugmentation(**options | fitted, rng=random.Random(0))(
        input_spec=features.clone(), length=lengths
    )
    assert torch.equal(augment(target, features, lengths, **options, rng=0), expected)


@pytest.mark.parametrize("options", [SPEC_AUGMENTS["citrinet"], EVERY_KIND, EVERY_KIND | LEGACY])
def test_mask_value_is_written_and_neither_the_input_nor_its_padding_is(target, options):
    features, lengths = torch.ones(4, 32, 128, device=target.device), torch.full((4,), 64)
    result = augment(target, features, lengths, **options, mask_value=-1, rng=0)
    assert result.unique().tolist() == [-1, 1]
    assert (features == 1).all()
    assert (result.masked_select(~valid_cells(lengths, 128)) == 1).all()


def test_in_place_writes_into_the_input(target):
    features = torch.ones(2, 32, 100, device=target.device)
    result = augment(target, features, [100, 100], **EVERY_KIND, inplace=True, rng=0)
    assert torch.equal(result, features.cpu()) and not features.all()


def test_legacy_masks_and_cutout_follow_seed_everything(target):
    def masked(seed):
        pl.seed_everything(seed)
        return augment(target, noise(2, 32, 100), [100, 100], **EVERY_KIND, legacy_mode=True)

    assert torch.equal(masked(0), masked(0))
    assert not torch.equal(masked(0), masked(1))


def test_gradients_pass_through_kept_cells(target):
    features = torch.ones(2, 32, 100, requires_grad=True)
    result = augment(target, features, [100, 60], **EVERY_KIND, rng=0)
    result.sum().backward()
    assert torch.equal(features.grad, result) and not result.all()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_continues_with_a_generator_of_its_own(clone):
    original, batch = (
        FastSpecAugment(**EVERY_KIND, legacy_mode=True, rng=1),
        {"input_spec": noise(2, 32, 100), "length": torch.tensor([100, 60])},
    )
    twin = clone(original)
    assert twin.sampler.handle != original.sampler.handle
    assert torch.equal(twin(**batch), original(**batch))


@pytest.mark.parametrize("mode", [{}, LEGACY], ids=["default", "legacy"])
def test_lengths_outside_the_tensor_are_clamped(target, mode):
    features, options = noise(2, 32, 100), SPEC_AUGMENTS["conformer"] | mode
    torch.manual_seed(0)
    stock = SpectrogramAugmentation(**options, rng=random.Random(0))
    expected = stock(input_spec=features.to(target.device), length=torch.tensor([100, 0], device=target.device)).cpu()
    torch.manual_seed(0)
    assert torch.equal(augment(target, features, [5000, -3], **options, rng=0), torch.stack([expected[0], features[1]]))


@pytest.mark.parametrize("shape", [(0, 8, 10), (2, 8, 0)])
def test_empty_input_gives_an_empty_result(target, shape):
    assert augment(target, torch.zeros(shape), [0] * shape[0], **EVERY_KIND).shape == shape


@pytest.mark.parametrize(
    "options",
    [
        *(
            {name: -1}
            for name in ("freq_masks", "time_masks", "freq_width", "time_width", "rect_masks", "rect_time", "rect_freq")
        ),
        {"time_width": 1.5},
        {"freq_width": 0.2},
        {"mask_value": "median"},
        {"sampling": "fair"},
        {"sampling": "balanced", "legacy_mode": True},
        {"max_masked_share": 0.5},
        {"time_mask_rate": 0.01},
        {"probability": 2},
        {"time_warp": -1},
        {"backend": "cuda"},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        FastSpecAugment(**options)
