import copy

import pytest
import torch

from nemo_ext.asr.encoder.blocks import Seeds
from nemo_ext.ops.packed.operands import Dropout
from tests.asr.encoder.pairs import (
    GivenMasks,
    assert_same,
    features_for,
    packed_copy,
    packed_pass_of,
    step,
    stock_encoder,
)

EVERY_DROPOUT = {"dropout": 0.2, "dropout_att": 0.2, "dropout_emb": 0.2, "dropout_pre_encoder": 0.2}
BACKENDS = ("numba", "torch")


def outputs_of_many_draws(encoder, rows, passes):
    features, lengths = features_for(encoder, [20])
    with torch.no_grad():
        batch = {"audio_signal": features.expand(rows, -1, -1), "length": lengths.expand(rows)}
        return torch.cat([encoder(**batch)[0] for _ in range(passes)]).flatten(1)


@pytest.mark.slow
@pytest.mark.parametrize("site", ["dropout", "feed_forward1.dropout", "self_attn.dropout", "input", "positions"])
def test_each_dropout_gives_outputs_stocks_mean_and_spread(site):
    stock = stock_encoder(torch.float32, n_layers=1, conv_norm_type="layer_norm", dropout_emb=1e-9)
    own = {"input": stock.pos_enc.dropout, "positions": stock.pos_enc.dropout_emb}
    (own.get(site) or stock.layers[0].get_submodule(site)).p = 0.3
    # The rows of a batch share the positions' mask.
    rows, passes = (1, 250) if site == "positions" else (4000, 1)
    expected, error = outputs_of_many_draws(stock, rows, passes), (2 / (rows * passes)) ** 0.5
    for backend in BACKENDS:
        actual = outputs_of_many_draws(packed_copy(stock, backend), rows, passes)
        assert ((actual.mean(0) - expected.mean(0)).abs() < 4.5 * error * expected.std(0)).all()
        assert float((actual.std(0) / expected.std(0)).mean()) == pytest.approx(1, abs=error)


@pytest.mark.parametrize("recompute", [False, True])
def test_stock_given_our_masks_has_our_outputs_and_gradients(monkeypatch, target, recompute):
    stock = stock_encoder(torch.float32, dropout=0.2, dropout_att=0.3).to(target.device)
    stock.layers[1].feed_forward1.dropout.p = 0.5
    features, lengths = features_for(stock, [150, 37, 0, 4])
    drawn, draw = [], Seeds.dropout
    monkeypatch.setattr(Seeds, "dropout", lambda *args: drawn.append(draw(*args)) or drawn[-1])
    actual = step(packed_pass_of(stock, target.backend, recompute), features, lengths)

    given, masks = copy.deepcopy(stock).double(), GivenMasks(drawn, actual["lengths"])
    for layer in given.layers:
        for owner in (layer, layer.feed_forward1, layer.self_attn, layer.feed_forward2):
            owner.dropout = masks
    expected = step(given, features.double(), lengths)
    assert len(drawn) == 14 and next(masks.dropouts, None) is None
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-4, check_dtype=False)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("sdpa", [False, True])
def test_recompute_changes_no_bit_of_the_gradients_the_statistics_or_the_generator(backend, sdpa):
    stock = stock_encoder(torch.float32, **EVERY_DROPOUT, stochastic_depth_drop_prob=0.3, use_pytorch_sdpa=sdpa)
    batch = features_for(stock, [90, 37, 4])
    results = [(step(packed_copy(stock, backend, each), *batch), torch.rand(1)) for each in (True, False)]
    assert_same(*results, tolerance=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rate_of_one_drops_everything_as_in_stock(backend):
    stock = stock_encoder(torch.float32, dropout=1.0, dropout_att=1.0)
    batch = features_for(stock, [50, 9])
    assert_same(step(packed_copy(stock, backend), *batch), step(stock, *batch), tolerance=1e-4)


def test_masks_from_a_seed_show_no_pattern_along_a_frame_between_frames_or_between_calls():
    torch.manual_seed(0)
    seeds = torch.tensor([12345, 12346])  # as alike as two can be
    masks = (Dropout.at_rate(0.1, seeds, site).keep_mask(torch.arange(512), torch.arange(2048)) for site in range(2))
    first, second = (mask.flatten().float() - 0.9 for mask in masks)
    error = 4.5 / len(first) ** 0.5
    assert abs(first.mean()) < 0.3 * error
    for other in (second, *(first.roll(lag) for lag in (1, 2, 8, 16, 512, 2048, 6144, 65536))):
        assert abs((first * other).mean() / 0.09) < error


def test_threads_change_neither_the_masks_nor_the_results(set_threads):
    stock, results = stock_encoder(torch.float32, **EVERY_DROPOUT, d_model=64, ff_expansion_factor=4), []
    for threads in (1, 3):
        set_threads(threads)
        results.append(step(packed_copy(stock, "numba"), *features_for(stock, [900, 610, 0, 333])))
    torch.testing.assert_close(*results, rtol=1e-3, atol=2e-3)
