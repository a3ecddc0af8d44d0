import copy
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nemo.core.classes.mixins import AccessMixin

from tests.asr.encoder.pairs import (
    EVERY_LINEAR,
    PATHS,
    assert_same,
    features_for,
    loss_of,
    packed_copy,
    packed_pass_of,
    random_case,
    relative_error,
    state_of,
    step,
    stock_encoder,
    valid_part,
    with_linear_adapters,
    with_lora,
)


@pytest.mark.slow
@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.integers(0, 2**32))
def test_outputs_gradients_and_statistics_are_stocks_in_float64(seed):
    draw = random.Random(seed)
    stock, features, lengths = random_case(draw, torch.float64)
    if (adapters := draw.choice([None, None, "linear", "lora"])) == "linear":
        with_linear_adapters(stock)
    elif adapters == "lora":
        with_lora(stock, draw.sample(EVERY_LINEAR, 3), draw.choice([1, 2]))
    ours = [packed_pass_of(stock, path, recompute=draw.random() < 0.3) for path in PATHS]
    expected, next_draws = step(stock, features, lengths, seed), (random.random(), torch.rand(1))
    for encoder in ours:
        assert_same(step(encoder, features, lengths, seed), expected)
        assert (random.random(), torch.rand(1)) == next_draws


@pytest.mark.slow
@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 2**32))
def test_the_numba_kernels_give_stocks_float64_results_in_float32(seed):
    stock, features, lengths = random_case(random.Random(seed), torch.float32)
    ours = packed_pass_of(stock, "numba")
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
def test_padded_output_frames_of_an_encoder_on_its_own_are_zero(path):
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


@pytest.mark.usefixtures("plain_convolutions")
@pytest.mark.parametrize("norm", ["batch_norm", "layer_norm"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("weights_too", [False, True])
def test_low_precision_is_about_as_close_to_float64_as_stocks(norm, dtype, weights_too):
    stock = stock_encoder(torch.float32, conv_norm_type=norm, d_model=32)
    features, lengths = features_for(stock, [150, 90, 31])
    exact = step(copy.deepcopy(stock).double(), features.double(), lengths)
    if weights_too:
        stock, features = stock.to(dtype), features.to(dtype)
    autocast = None if weights_too else dtype
    ours, stocks = (step(each, features, lengths, autocast=autocast) for each in (packed_copy(stock), stock))
    assert relative_error(ours, exact) < 1.5 * relative_error(stocks, exact)


@pytest.mark.parametrize("path", ["numba", "torch"])
@pytest.mark.parametrize("context", [[3, 4, 2], [-1, 2, 0], [0, 1, -1], [-1, -1, -1]])
def test_chunks_with_a_right_context_are_stocks_even_where_a_query_sees_no_key(path, context):
    stock = stock_encoder(torch.float32)
    stock.att_context_style, stock.att_context_size = "chunked_limited_with_rc", context
    ours, batch = packed_copy(stock, path), features_for(stock, [70, 9])
    assert_same(step(ours, *batch), step(stock, *batch), tolerance=1e-3)
