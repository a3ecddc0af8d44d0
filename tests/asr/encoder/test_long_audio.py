"""Local attention, rows longer than a piece of subsampling, and frames that are already subsampled."""

import copy

import pytest
import torch

from nemo_ext.asr.encoder.packed_pass import encode
from nemo_ext.cli.measuring.tally import Tally
from tests.asr.encoder.pairs import assert_same, features_for, loss_of, packed_pass_of, state_of, step, stock_encoder


@pytest.mark.parametrize("context", [[8, 8], [20, 5], [3, 40], [0, 6]], ids=str)
def test_local_attention_trains_as_stocks_even_where_its_contexts_differ(target, context):
    local = {"self_attention_model": "rel_pos_local_attn", "att_context_size": context}
    stock = stock_encoder(torch.float32, n_layers=1, subsampling_factor=2, **local)
    features, lengths = features_for(stock.to(target.device), [560, 0, 37, 4])
    actual = step(packed_pass_of(stock, target.backend), features, lengths)
    expected = step(stock.double(), features.double(), lengths)
    torch.testing.assert_close(
        actual, expected, rtol=1e-3, atol=2e-2 if target.device == "cuda" else 5e-4, check_dtype=False
    )


@pytest.mark.parametrize("subsampling", ["dw_striding", "striding"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("factor", [2, 8])
def test_a_row_that_subsampling_cuts_into_segments_trains_as_in_stock(monkeypatch, subsampling, causal, factor):
    monkeypatch.setattr("nemo_ext.ops.packed.layout._SHORTEST_SEGMENT", 5)
    monkeypatch.setattr("nemo_ext.asr.encoder.packed_pass._PIECE_ON_CPU", 100)
    stock = stock_encoder(subsampling=subsampling, causal_downsampling=causal, subsampling_factor=factor, n_layers=1)
    batch = features_for(stock, [163, 0, 80, 79, 81, 40])
    assert_same(step(packed_pass_of(stock), *batch), step(stock, *batch))


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_under_a_limited_context_ten_times_the_audio_takes_ten_times_the_bytes(backend):
    def costs(frames):
        features, lengths = features_for(stock, [frames])
        with Tally() as tally:
            encoded, _ = encode(stock, features, lengths, backend=backend, recompute=False)
            kept = tally.bytes_alive()
            encoded.sum().backward()
        return kept, sum(launch.bytes_moved for launch in tally.launches)

    stock = stock_encoder(torch.float32, n_layers=1, att_context_size=[16, 16], pos_emb_max_len=40_000)
    costs(100)
    assert all(ten < 11 * one for one, ten in zip(costs(4000), costs(40_000), strict=True))


@pytest.mark.parametrize("lengths", [[30, 0, 11], None])
def test_frames_that_are_already_subsampled_train_as_in_stock(lengths):
    stock, results = stock_encoder(), []
    lengths = None if lengths is None else torch.tensor(lengths)
    for encoder in (packed_pass_of(stock), copy.deepcopy(stock)):
        frames = torch.randn(3, 33, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        encoded = encoder(audio_signal=frames.requires_grad_(), length=lengths, bypass_pre_encode=True)
        (loss := loss_of(*encoded)).backward()
        results.append([loss, encoded[1], frames.grad, state_of(encoder)])
    assert_same(*results)
