"""The Triton backend against stock: on a GPU if there is one, and else interpreted."""

import copy
import itertools
import random
import statistics

import pytest
import torch

from tests.asr.encoder.pairs import (
    assert_same,
    errors_against_stocks,
    features_for,
    packed_copy,
    packed_pass_of,
    ran_packed,
    random_case,
    step,
    stock_encoder,
)

pytest.importorskip("triton")

FAST_CONFORMER = {"subsampling_factor": 8, "conv_kernel_size": 9, "d_model": 32, "feat_in": 16, "pos_emb_max_len": 200}
STREAMING = {"causal_downsampling": True, "conv_context_size": "causal", "conv_norm_type": "layer_norm"}
RECIPES = {
    "FastConformer": (FAST_CONFORMER, [300, 0, 1, 77]),
    "no biases": (FAST_CONFORMER | {"use_bias": False, "xscaling": False}, [120, 77]),
    "striding, kernel of 31": ({"subsampling": "striding", "conv_kernel_size": 31}, [150, 9, 140]),
    "cache-aware": (STREAMING | {"att_context_size": [14, 6], "att_context_style": "chunked_limited"}, [400, 33]),
    "lopsided": ({"att_context_size": [70, 3], "conv_context_size": [3, 1]}, [600, 20]),
    "abs_pos": ({"self_attention_model": "abs_pos", "pos_emb_max_len": 300}, [290, 20]),
    "rows of 0, 1 and 1,000": ({"subsampling_factor": 2, "n_layers": 1, "n_heads": 1}, [0, 2, 2000]),
    "no frames": ({}, [0, 0]),
}


def pooled_ratios(draws):
    """`errors_against_stocks` over several draws of ours, stock's and the exact results."""

    def stacked(results):
        return {
            name: value if value is None else torch.stack([each[name] for each in results])
            for name, value in results[0].items()
        }

    return errors_against_stocks(*map(stacked, zip(*draws, strict=True)))


def assert_as_near_to_float64_as_stock(stock, features, lengths, device):
    """Two float32 passes round differently, so one small tensor may be several times further off. Most may not.

    Stock's own error varies tenfold between draws, so a case that is out of bounds pools up to four.
    """
    stock, lengths, draws = stock.to(device), lengths.to(device), []
    for shift in range(4):
        drawn = features.roll(shift, 1).to(device)
        rounded = [step(each, drawn, lengths) for each in (packed_pass_of(stock, "triton"), copy.deepcopy(stock))]
        draws.append([*rounded, step(copy.deepcopy(stock).double(), drawn.double(), lengths)])
        ratios = pooled_ratios(draws)
        if statistics.median(ratios.values()) < 1.5 and max(ratios.values()) < 10:
            return
    pytest.fail(f"the median is {statistics.median(ratios.values())}, and the worst {max(ratios, key=ratios.get)}")


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_kind_of_recipe_is_as_near_to_float64_as_stock(recipe, device):
    options, lengths = RECIPES[recipe]
    stock = stock_encoder(torch.float32, **options)
    assert_as_near_to_float64_as_stock(stock, *features_for(stock, lengths, padding=8), device)


@pytest.mark.parametrize("seed", range(10))
def test_random_options_and_lengths_are_as_near_to_float64_as_stock(seed, device):
    assert_as_near_to_float64_as_stock(*random_case(random.Random(seed), torch.float32), device)


@pytest.mark.parametrize("context", [{}, {"att_context_size": [9, 2]}])
def test_attention_in_spans_that_cut_rows_changes_nothing(monkeypatch, context, device):
    monkeypatch.setattr("nemo_ext.ops.packed.cuda.attention.SPAN_CELLS", 1200 if context else 12_000)
    stock = stock_encoder(torch.float32, n_layers=1, pos_emb_max_len=400, **context)
    assert_as_near_to_float64_as_stock(stock, *features_for(stock, [30, 0, 390, 130]), device)


def test_a_query_that_sees_no_key_gets_stocks_zeros(device):
    stock = stock_encoder(torch.float32, n_layers=1)
    stock.att_context_style, stock.att_context_size = "chunked_limited_with_rc", [-1, 1, 2]
    assert_as_near_to_float64_as_stock(stock, *features_for(stock, [70, 9]), device)


def test_inference_gives_stocks_output_whatever_the_other_rows_hold(device):
    stock = stock_encoder(torch.float32, subsampling_factor=8).to(device).eval()
    ours, (features, lengths) = packed_copy(stock, "triton"), features_for(stock, [90, 37, 41])
    assert ran_packed(ours, features, lengths)
    with torch.inference_mode():
        alone, _ = stock(audio_signal=features[1:2, :, :37], length=lengths[1:2])
        features[0], features[2], features[1, :, 37:] = torch.nan, torch.inf, torch.nan
        assert_same(ours(audio_signal=features, length=lengths)[0][1:2, :, : alone.shape[2]], alone, 1e-5)


def test_the_features_get_stocks_gradient(device):
    stock, gradients = stock_encoder(torch.float32, n_layers=1).to(device), []
    for encoder in (packed_copy(stock, "triton"), stock):
        features, lengths = features_for(stock, [50, 9])
        step(encoder, features.requires_grad_(), lengths)
        gradients.append(features.grad)
    assert_same(*gradients, tolerance=1e-4)


def away_from_the_relus(stock):
    """Each channel of subsampling firmly on or off. One cell that tips, on either side, outweighs all the rounding."""
    for conv, after in itertools.pairwise(stock.pre_encode.conv):
        if isinstance(after, torch.nn.ReLU):
            conv.weight.data *= 0.25
            conv.bias.data = 2 * conv.bias.data.sign()
    return stock


@pytest.mark.usefixtures("plain_convolutions")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("weights_too", [False, True])
def test_in_half_precision_no_gradient_is_much_further_from_float64_than_stocks(dtype, weights_too, device):
    """Over several draws, since one tensor's error in one draw is too noisy to compare."""
    options = FAST_CONFORMER | {"d_model": 64, "n_layers": 1, "subsampling_conv_channels": 32}
    autocast, draws = None if weights_too else dtype, []
    for seed in range(3):
        stock = away_from_the_relus(stock_encoder(torch.float32, seed, **options))
        stock.to(device, dtype if weights_too else None)
        features, lengths = features_for(stock, [200, 131], seed=seed)
        exact = step(copy.deepcopy(stock).double(), features.double(), lengths)
        rounded = [step(each, features, lengths, autocast=autocast) for each in (packed_copy(stock, "triton"), stock)]
        draws.append([*rounded, exact])
    ratios = pooled_ratios(draws)
    assert max(ratios.values()) < 1.5, max(ratios, key=ratios.get)


def test_in_bfloat16_the_position_gradient_has_no_bias(device):
    """A query's gradients by offset add up to zero, so with one query throughout, the positions' gradients do too.

    The values have a large common part. A delta taken from the rounded context would turn its rounding into a bias.
    """
    import numpy as np

    from nemo_ext.ops.packed.cuda import TritonKernels
    from nemo_ext.ops.packed.layout import Layout, Strides, Window
    from nemo_ext.ops.packed.operands import AttentionSums, Dropout, PartialSums, Relative

    torch.manual_seed(0)
    frames, size, kernels = 128, 16, TritonKernels()
    layout = Layout.plan(np.array([frames]), (1, frames), Strides(0), Window(), torch.device(device))
    queries, keys, values = torch.ones(frames, size), torch.randn(frames, size), 30 + torch.randn(frames, size)
    qkv, biases = (
        torch.cat([queries, keys / 4, values], 1).to(device, torch.bfloat16),
        torch.zeros(2, 1, size).to(device),
    )
    operands = (Relative(torch.zeros(layout.offsets, size).to(qkv), *biases), layout, 1, Dropout())
    context, kept = kernels.attention(qkv, *operands, True)
    sums = AttentionSums(None, *PartialSums(dict(zip("uv", biases, strict=True)), 1).values())
    _, gradient = kernels.attention_backward(torch.ones_like(context), qkv, kept, *operands, sums)

    weights, grad_weights = (keys.to(qkv).double() / 16).sum(1).softmax(0), qkv[:, 2 * size :].double().sum(1)
    bias_from_the_context = frames * size**-0.5 * (context[0].double().sum() - weights @ grad_weights)
    assert abs(gradient[:, 0].double().sum()) < 0.02 * abs(bias_from_the_context)
