import random

import pytest
import torch
from nemo.collections.asr.modules import SpectrogramAugmentation

from nemo_ext import FastSpecAugment, FusedNormalizer
from tests.support.parity import assert_within, featurize, fused, stock, stock_with_bounds
from tests.support.recipes import ASR, SPEC_AUGMENTS
from tests.support.signals import noise, speech

pytestmark = [pytest.mark.xdist_group("compile"), pytest.mark.slow]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_the_preprocessor_compiles_whole_and_once_for_all_shapes(target):
    recipe = ASR | {"pad_to": 16}
    module = fused(target, recipe)
    compiled = torch.compile(module, fullgraph=True)
    for index, texts in enumerate([["one", "two"], ["six", "one", "nine"], ["seven", "two", "one", "one"]]):
        audio, lengths = speech(texts)
        with torch.compiler.set_stance("fail_on_recompile" if index == 2 else "default"):
            assert_within(featurize(compiled, audio, lengths), stock_with_bounds(recipe, audio, lengths))


def test_two_compiled_calls_on_one_input_draw_two_dithers(target):
    module, batch = (
        fused(target, dither=0.1).train(),
        {"input_signal": noise(1, 800).to(target.device), "length": torch.tensor([800], device=target.device)},
    )
    first, second = torch.compile(lambda: (module(**batch)[0], module(**batch)[0]), fullgraph=True)()
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("recipe", "inplace"),
    [(SPEC_AUGMENTS["conformer"], False), (SPEC_AUGMENTS["marblenet"] | {"use_vectorized_spec_augment": False}, True)],
)
def test_compiled_spec_augment_masks_what_eager_stock_masks(target, recipe, inplace):
    ours = torch.compile(FastSpecAugment(**recipe, rng=5, inplace=inplace, backend=target.backend), fullgraph=True)
    results = []
    for module in (ours, SpectrogramAugmentation(**recipe, rng=random.Random(5))):
        torch.manual_seed(0)
        batches = [noise(2, 32, frames).to(target.device) for frames in (100, 100, 120)]
        results.append(
            [module(input_spec=each, length=torch.full((2,), each.shape[2], device=target.device)) for each in batches]
        )
    assert all(map(torch.equal, *results))


def test_compiled_extras_keep_gradients_and_follow_the_strength():
    module = FastSpecAugment(time_masks=5, freq_masks=2, sampling="balanced", time_warp=3, mask_value="mean")
    compiled, features = torch.compile(module, fullgraph=True, backend="aot_eager"), noise(2, 16, 60).requires_grad_()
    batch = {"input_spec": features, "length": torch.tensor([60, 40])}
    gradients = []
    for each in (compiled, module):
        torch.manual_seed(0)
        gradients += torch.autograd.grad(each(**batch).square().sum(), features)
    torch.testing.assert_close(*gradients)
    module.sampler.strength = 0.0
    assert torch.equal(compiled(**batch), features)


def test_the_normalizer_compiles_whole(target):
    raw, frames = featurize(stock(normalize=None, features=20), *speech())
    compiled = torch.compile(FusedNormalizer(backend=target.backend), fullgraph=True, backend="aot_eager")
    actual = compiled(input_signal=raw.to(target.device), length=frames.to(target.device))
    assert_within([each.cpu() for each in actual], stock_with_bounds(ASR | {"features": 20}, *speech()))
