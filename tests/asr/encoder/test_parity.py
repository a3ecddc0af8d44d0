import copy
import random
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nemo.core.classes.mixins import AccessMixin

from tests.asr.encoder.pairs import (
    PATHS,
    assert_same,
    features_for,
    loss_of,
    packed_copy,
    relative_error,
    state_of,
    step,
    stock_encoder,
    valid_part,
)

CONTEXTS = [
    {},
    {"att_context_size": [3, 1]},
    {"att_context_size": [-1, 0]},
    {"att_context_size": [4, 1], "att_context_style": "chunked_limited"},
    {"att_context_size": [[6, 2], [6, 1], [6, 0], [-1, -1]], "att_context_style": "chunked_limited"},
]
CHOICES = {
    "feat_in": [8, 11],
    "feat_out": [-1, 7],
    "d_model": [12, 12, 48],
    "subsampling_conv_channels": [5, 17],
    "self_attention_model": ["rel_pos", "abs_pos"],
    "subsampling": ["dw_striding", "striding"],
    "subsampling_factor": [2, 4, 8],
    "causal_downsampling": [False, True],
    "conv_norm_type": ["batch_norm", "batch_norm", "layer_norm"],
    "conv_context_size": [None, "causal", [1, 3]],
    "use_bias": [True, False],
    "untie_biases": [True, False],
    "xscaling": [True, False],
    "use_pytorch_sdpa": [False, False, True],
    "stochastic_depth_drop_prob": [0.0, 0.5],
}


def random_case(draw, dtype):
    """Drawn evenly: hypothesis's own choices stay close to the first of each option."""
    options = {name: draw.choice(values) for name, values in CHOICES.items()} | draw.choice(CONTEXTS)
    stock = stock_encoder(dtype, **options).train(draw.random() < 0.75)
    frozen = draw.choice([None, None, stock.pre_encode, stock.layers[0], stock.layers[1].conv])
    if frozen is not None:
        frozen.requires_grad_(False).eval()
    lengths = [draw.choice([0, 1, draw.randint(2, 20), draw.randint(20, 150)]) for _ in range(draw.randint(1, 5))]
    return stock, *features_for(stock, lengths, padding=draw.choice([0, 3, 30]) + 9 * (max(lengths) < 9))


@pytest.mark.slow
@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.integers(0, 2**32))
def test_outputs_gradients_and_statistics_are_stocks_in_float64(seed):
    draw = random.Random(seed)
    stock, features, lengths = random_case(draw, torch.float64)
    ours = [packed_copy(stock, path, recompute=draw.random() < 0.3) for path in PATHS]
    expected, next_draws = step(stock, features, lengths, seed), (random.random(), torch.rand(1))
    for encoder in ours:
        # Mixed precision's layout too, which float64 would never choose.
        with mock.patch("nemo_ext.asr.encoder.batch._GROUPS_OTHERWISE", draw.choice([1, 2])):
            assert_same(step(encoder, features, lengths, seed), expected)
        assert (random.random(), torch.rand(1)) == next_draws
        assert not encoder._reasons_logged


@pytest.mark.slow
@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 2**32))
def test_the_numba_kernels_give_stocks_float64_results_in_float32(seed):
    stock, features, lengths = random_case(random.Random(seed), torch.float32)
    ours = packed_copy(stock, "numba")
    assert (
        relative_error_of_trained(step(ours, features, lengths), step(stock.double(), features.double(), lengths))
        < 1e-4
    )


def relative_error_of_trained(actual, expected):
    return relative_error(
        *({name: value for name, value in each.items() if value is not None} for each in (actual, expected))
    )


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("sdpa", [False, True])
@pytest.mark.parametrize("lengths", [[0, 0], [1], [0, 1, 40], [40, 40]])
def test_empty_and_short_rows_train_as_in_stock(path, sdpa, lengths):
    stock = stock_encoder(use_pytorch_sdpa=sdpa)
    ours, batch = packed_copy(stock, path), features_for(stock, lengths, padding=8)
    assert_same(step(ours, *batch), step(stock, *batch))


@pytest.mark.parametrize("lengths", [[0, 0], [1], [0, 1, 40]])
def test_the_numba_kernels_take_empty_and_short_rows(lengths):
    stock = stock_encoder(torch.float32)
    ours, batch = packed_copy(stock, "numba"), features_for(stock, lengths, padding=8)
    assert_same(step(ours, *batch), step(stock, *batch), tolerance=1e-3)


@pytest.mark.parametrize("path", PATHS)
def test_a_batch_of_one_frame_which_stock_refuses_leaves_finite_statistics(path):
    ours = packed_copy(stock_encoder(), path)
    assert all(value.isfinite().all() for value in step(ours, *features_for(ours, [1])).values())


@pytest.mark.parametrize("path", PATHS)
def test_padded_output_frames_are_zero(path):
    ours = packed_copy(stock_encoder(feat_out=7), path)
    features, lengths = features_for(ours, [50, 9], padding=8)
    encoded, encoded_lengths = ours(audio_signal=features, length=lengths)
    assert torch.equal(encoded, valid_part(encoded, encoded_lengths))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-5)])
def test_a_rows_evaluation_does_not_depend_on_its_batch_even_a_broken_one(path, dtype, tolerance):
    ours = packed_copy(stock_encoder(dtype, att_context_size=[3, 1]), path).eval()
    features, lengths = features_for(ours, [90, 37, 41, 80])
    features[0], features[2], features[1, :, 37:] = torch.nan, torch.inf, torch.nan
    alone, _ = ours(audio_signal=features[1:2, :, :37], length=lengths[1:2])
    assert_same(ours(audio_signal=features, length=lengths)[0][1:2, :, : alone.shape[2]], alone, tolerance)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_features_get_stocks_gradient(path, dtype):
    stock, gradients = stock_encoder(dtype), []
    for encoder in (packed_copy(stock, path), stock):
        features, lengths = features_for(stock, [50, 9])
        step(encoder, features.requires_grad_(), lengths)
        gradients.append(features.grad)
    assert_same(*gradients, tolerance=1e-8 if dtype == torch.float64 else 1e-4)


def test_one_length_serves_every_row_as_in_stock():
    stock = stock_encoder()
    features, lengths = features_for(stock, [30, 41])
    assert_same(step(packed_copy(stock), features, lengths[:1]), step(stock, features, lengths[:1]))


@pytest.mark.parametrize("path", PATHS)
def test_no_lengths_mean_full_rows_and_chunked_subsampling_changes_nothing(path):
    stock = stock_encoder(subsampling_conv_chunking_factor=2)
    ours, (features, lengths) = packed_copy(stock, path), features_for(stock, [70, 30, 61, 5])
    for given_lengths in (None, lengths):
        assert_same(step(ours, features, given_lengths), step(stock, features, given_lengths))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("recompute", [False, True])
def test_two_passes_before_one_backward_match_stock_under_a_cumulative_average(path, recompute):
    stock = stock_encoder()
    stock.layers[0].conv.batch_norm.momentum = None
    ours = packed_copy(stock, path, recompute)
    for encoder in (ours, stock):
        batches = (features_for(stock, lengths) for lengths in ([50, 9], [20, 31, 4]))
        sum(loss_of(*encoder(audio_signal=x, length=lengths)) for x, lengths in batches).backward()
    assert_same(state_of(ours), state_of(stock))


@pytest.mark.parametrize("path", PATHS)
def test_interctc_and_layer_captures_get_stocks_tensors(path):
    stock, captured = stock_encoder(feat_out=7, stochastic_depth_drop_prob=0.3), []
    for module in stock.modules():
        module.model_guid = "captures"
    AccessMixin.update_access_cfg({"interctc": {"capture_layers": [0, 1]}, "save_encoder_tensors": True}, "captures")
    AccessMixin.set_access_enabled(True, "captures")
    for encoder in (packed_copy(stock, path, recompute=True), stock):
        lengths = step(encoder, *features_for(stock, [50, 9]))["lengths"]
        registry = AccessMixin.get_module_registry(encoder)
        (inter,), (last,) = registry[""]["interctc/layer_output_0"], registry["layers.1"]["encoder"]
        captured.append(
            [valid_part(inter, lengths), valid_part(last.mT, lengths), registry[""]["interctc/layer_length_1"]]
        )
    assert_same(*captured)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("norm", ["batch_norm", "layer_norm"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("weights_too", [False, True])
def test_low_precision_is_about_as_close_to_float64_as_stocks(path, norm, dtype, weights_too):
    stock = stock_encoder(torch.float32, conv_norm_type=norm, d_model=32)
    features, lengths = features_for(stock, [150, 90, 31])
    exact = step(copy.deepcopy(stock).double(), features.double(), lengths)
    if weights_too:
        stock, features = stock.to(dtype), features.to(dtype)
    errors = []
    for encoder in (packed_copy(stock, path), stock):
        with torch.autocast("cpu", dtype, enabled=not weights_too):
            encoded, encoded_lengths = encoder(audio_signal=features, length=lengths)
        loss_of(encoded, encoded_lengths).backward()
        result = {"output": valid_part(encoded, encoded_lengths).detach(), "lengths": encoded_lengths}
        errors.append(relative_error(result | state_of(encoder), exact))
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.cuda
@pytest.mark.parametrize("sdpa", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_cuda_gives_stocks_results(sdpa, dtype):
    stock = stock_encoder(torch.float64 if dtype is None else torch.float32, d_model=32, use_pytorch_sdpa=sdpa).cuda()
    ours, (features, lengths) = packed_copy(stock), features_for(stock, [150, 90, 31, 20, 0])
    exact = step(stock.double(), features.double(), lengths)
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        encoded, encoded_lengths = ours(audio_signal=features, length=lengths)
    loss_of(encoded, encoded_lengths).backward()
    result = {"output": valid_part(encoded, encoded_lengths).detach(), "lengths": encoded_lengths} | state_of(ours)
    assert relative_error(result, exact) < (1e-9 if dtype is None else 0.1)
