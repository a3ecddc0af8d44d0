"""The packed pass gives stock's padded frames and their gradients."""

import copy
import functools
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.asr.encoder.pairs import (
    EVERY_LINEAR,
    SMALL,
    assert_same,
    features_for,
    packed_copy,
    random_case,
    relative_error,
    state_of,
    stock_encoder,
    with_linear_adapters,
    with_lora,
)
from tests.switch.jobs import packed_passes


def unmasked_copy(stock, *options, **named):
    (ours := packed_copy(stock, *options, **named)).zero_padding = False
    return ours


def unmasked_step(encoder, features, lengths, **options):
    random.seed(0)
    torch.manual_seed(0)
    encoded, _ = encoder(audio_signal=features, length=lengths, **options)
    (encoded * torch.arange(encoded.numel(), device=encoded.device).view(encoded.shape).sin()).sum().backward()
    return {"output": encoded.detach()} | {name: each for name, each in state_of(encoder).items() if each is not None}


@pytest.mark.parametrize("seed", range(24))
def test_a_loss_over_every_frame_is_stocks_in_float64(seed):
    draw = random.Random(seed)
    stock, features, lengths = random_case(draw, torch.float64)
    if seed % 6 == 0:
        with_linear_adapters(stock)
    elif seed % 6 == 1:
        with_lora(stock, draw.sample(EVERY_LINEAR, 3))
    with packed_passes() as passes:
        actual = unmasked_step(unmasked_copy(stock, recompute=draw.random() < 0.3), features, lengths)
    assert_same(actual, unmasked_step(stock, features, lengths))
    assert len(passes) == 1


@pytest.mark.parametrize("training", [False, True])
def test_every_backend_gives_stocks_padded_frames(target, training):
    stock = stock_encoder(torch.float32, n_layers=1).to(target.device).train(training)
    batch = features_for(stock, [50, 9, 0, 45], padding=3)
    actual = unmasked_step(unmasked_copy(stock, target.backend), *batch)
    assert relative_error(actual, unmasked_step(stock, *batch)) < 1e-4


def test_frames_that_bypass_subsampling_keep_their_own_padding():
    stock = stock_encoder()
    batch = torch.randn(3, 20, stock.d_model, dtype=torch.float64), torch.tensor([20, 3, 9])
    assert_same(*(unmasked_step(each, *batch, bypass_pre_encode=True) for each in (unmasked_copy(stock), stock)))


def test_a_rows_mean_over_padded_frames_varies_as_stocks_does_under_dropout():
    """It would vary ten times as much if they shared one mask. The modes are those of Monte Carlo dropout."""
    stock = stock_encoder(n_layers=1, dropout=0.3).eval()
    stock.layers[0].dropout.train()
    features, lengths = features_for(stock, [8, 20], padding=400)

    @torch.no_grad()
    def deviation(encoder):
        means = [encoder(audio_signal=features, length=lengths)[0][1].mean(1) for _ in range(40)]
        return float(torch.stack(means).std(0).mean())

    assert deviation(unmasked_copy(stock)) == pytest.approx(deviation(stock), rel=0.2)


class Holder(torch.nn.Module):
    def forward(self, encoder, **batch):
        return checkpoint(encoder, **batch, use_reentrant=False)


@pytest.mark.parametrize("held_by", ["a config", "a module"])
def test_an_encoder_of_a_model_gives_stocks_padded_frames_unasked(held_by):
    stock = stock_encoder()
    if held_by == "a config":
        ours = stock.from_config_dict({"_target_": "nemo.collections.ext.PackedConformerEncoder", **SMALL}).double()
        ours.load_state_dict(stock.state_dict())
    else:
        ours = functools.partial(Holder(), packed_copy(stock))
    features, lengths = features_for(stock, [50, 9])
    results = []
    for encoder in (ours, stock):
        mean = encoder(audio_signal=features.requires_grad_(), length=lengths)[0].mean(2)
        results.append((mean, torch.autograd.grad(mean.sin().sum(), features)))
    assert_same(*results)


def test_a_second_derivative_through_padded_frames_is_stocks():
    stock, results = stock_encoder(), []
    features, lengths = features_for(stock, [50, 0, 19])
    for encoder in (unmasked_copy(stock), stock):
        loss = encoder(audio_signal=features.requires_grad_(), length=lengths)[0].sin().sum()
        (slope,) = torch.autograd.grad(loss, features, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), list(encoder.parameters()), materialize_grads=True))
    torch.testing.assert_close(*results, rtol=1e-7, atol=1e-6)


@pytest.mark.usefixtures("plain_convolutions")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_they_are_about_as_close_to_float64_as_stocks(dtype):
    stock = stock_encoder(torch.float32, d_model=32)
    features, lengths = features_for(stock, [150, 90, 31])
    exact = unmasked_step(copy.deepcopy(stock).double(), features.double(), lengths)
    with torch.autocast("cpu", dtype):
        ours, stocks = (unmasked_step(each, features, lengths) for each in (unmasked_copy(stock), stock))
    assert relative_error(ours, exact) < 1.5 * relative_error(stocks, exact)
