"""`recompute: auto`."""

import functools
import random

import pytest
import torch

from nemo_ext.asr.encoder.packed_pass import encode
from nemo_ext.cli.measuring.tally import Tally
from tests.asr.encoder.pairs import (
    assert_same,
    features_for,
    packed_pass_of,
    random_case,
    step,
    stock_encoder,
    with_linear_adapters,
    with_lora,
)


def bytes_kept(encoder, batch, backend, **options):
    torch.manual_seed(0), random.seed(0)
    with Tally() as tally:
        _graph = encode(encoder, *batch, backend=backend, **options)
        return tally.bytes_alive()


def assert_within_every_budget(kept):
    """`kept(**options)` measures one pass."""
    kept(recompute=False)  # It may extend the position table, or probe the kernels.
    least, most = kept(recompute=True), kept(recompute=False)
    for share in (0, 0.3, 0.6, 0.9, 0.99):
        budget = round(least + share * (most - least))
        assert kept(recompute="auto", activation_budget=budget) <= budget


@pytest.mark.parametrize("seed", range(24))
def test_what_is_kept_stays_within_any_budget_that_recomputing_can_meet(seed):
    draw = random.Random(seed)
    stock, _, _ = random_case(draw, torch.float32)
    if seed % 4 == 0:
        with_linear_adapters(stock).requires_grad_()
    elif seed % 4 == 1:
        with_lora(stock, ["linear_q", "linear2"])
    batch = features_for(stock, [draw.randint(0, 900) for _ in range(draw.randint(1, 5))], padding=8)
    backend, zero_padding = draw.choice(["numba", "torch"]), draw.random() < 0.5
    assert_within_every_budget(functools.partial(bytes_kept, stock.train(), batch, backend, zero_padding=zero_padding))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_so_it_does_for_the_triton_kernels_in_bfloat16(seed):
    pytest.importorskip("triton")
    from nemo_ext.cli.measuring import gpu_model

    draw = random.Random(seed)
    stock = stock_encoder(torch.float32, n_layers=3, d_model=32, dropout=0.1, pos_emb_max_len=6000).train()
    rows = [draw.randint(0, 6000) for _ in range(draw.randint(1, 40))]

    def kept(**options):
        with gpu_model.traced() as tally, gpu_model.cuda_autocast():
            features, length = torch.empty(len(rows), stock._feat_in, max(rows)), torch.empty(len(rows), dtype=int)
            length.tolist = lambda: rows
            before = tally.bytes_alive()
            _graph = encode(stock, features, length, backend="triton", zero_padding=seed % 2 == 0, **options)
            return tally.bytes_alive() - before

    assert_within_every_budget(kept)


def test_a_budget_recomputes_no_more_than_a_layer_beyond_what_it_must_and_changes_no_gradient():
    stock = stock_encoder(torch.float32, n_layers=8, d_model=32, dropout=0.1, dropout_att=0.1, pos_emb_max_len=400)
    batch = features_for(stock, [400, 230])
    most = bytes_kept(stock, batch, "numba", recompute=False)
    assert bytes_kept(stock, batch, "numba", recompute="auto") == most
    options = {"recompute": "auto", "activation_budget": f"{most // 2048}KiB"}
    assert most * (1 / 2 - 1.3 / 8) < bytes_kept(stock, batch, "numba", **options) <= most / 2
    assert_same(
        step(packed_pass_of(stock, "numba", **options), *batch),
        step(packed_pass_of(stock, "numba"), *batch),
        tolerance=0,
    )
