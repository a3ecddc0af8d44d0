import json

import pytest
import torch

from nemo_ext.bench.encoder import Batch
from nemo_ext.bench.encoder_counts import count_as_on_gpu, count_step
from nemo_ext.cli.main import main
from tests.asr.encoder.pairs import features_for, packed_copy, stock_encoder

LENGTHS = [400, 90, 170, 60]


def trained_with_dropout(**options):
    return stock_encoder(
        torch.float32, dropout=0.1, dropout_att=0.1, subsampling_factor=8, pos_emb_max_len=800, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_a_gpu_gets_one_sync_and_no_more_launches_a_layer_than_from_stock_at_any_batch_size(autocast):
    def counts(encoder, copies=1):
        return count_as_on_gpu(encoder, Batch(*features_for(encoder, copies * LENGTHS)), autocast)

    stock = [trained_with_dropout(n_layers=layers) for layers in (1, 2)]
    ours = [packed_copy(each, "torch") for each in stock]
    (stock_one, stock_two), (one, two) = ([counts(each) for each in pair] for pair in (stock, ours))
    assert one.launches <= stock_one.launches
    assert two.launches - one.launches <= stock_two.launches - stock_one.launches
    assert counts(ours[0], copies=10).launches == one.launches
    assert two.host_syncs == 1


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("subsampling", ["dw_striding", "striding"])
def test_all_that_is_kept_is_less_than_subsamplings_first_activation(backend, subsampling):
    stock = trained_with_dropout(n_layers=1, feat_in=64, subsampling=subsampling, subsampling_conv_channels=64)
    kept = count_step(packed_copy(stock, backend), Batch(*features_for(stock, [400])), [400]).bytes_kept
    assert kept < 200 * 32 * 64 * 4


def test_with_recompute_a_layer_keeps_little_more_than_its_input():
    kept = []
    for layers in (1, 3):
        ours = packed_copy(trained_with_dropout(n_layers=layers), recompute=True)
        kept.append(count_step(ours, Batch(*features_for(ours, [800])), [800]).bytes_kept)
    generator_state, one_input = torch.get_rng_state().nbytes, 100 * 12 * 4
    assert one_input <= (kept[1] - kept[0]) / 2 < 1.1 * one_input + generator_state


@pytest.mark.slow
def test_the_benchmark_prints_and_saves_every_part(monkeypatch, tmp_path, capsys, set_threads):
    from nemo_ext.bench import encoder, encoder_suite

    for name, value in {"feat_in": 16, "d_model": 16, "n_heads": 2, "subsampling_conv_channels": 8}.items():
        monkeypatch.setitem(encoder.FAST_CONFORMER_LARGE, name, value)
    monkeypatch.delitem(encoder.SECONDS, "full")
    monkeypatch.setattr(encoder_suite, "keep_allocator_warm", lambda: False)
    arguments = ["--layers", "1", "--rounds", "1", "--threads", "1", "--skip", "compile"]
    main(["bench", "encoder", *arguments, "--json", str(tmp_path / "encoder.json")])
    saved = json.loads((tmp_path / "encoder.json").read_text())
    assert saved["tables"] in capsys.readouterr().out
    assert len(saved["results"]["timings"]) == 5 + 3 and saved["results"]["tenfold"]["time"]["median"] > 0
    flops = {each["by"]: each["counts"]["flops"] for each in saved["results"]["counts"] if each["path"] == "CPU"}
    assert flops["packed"] < flops["packed, `recompute`"] < flops["stock"]
