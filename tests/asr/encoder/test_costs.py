import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_ext.asr.encoder.packed_pass import encode
from nemo_ext.cli.bench.encoder import PARTS
from nemo_ext.cli.bench.encoder.counts import count_step
from nemo_ext.cli.bench.encoder.measure import Batch
from nemo_ext.cli.main import main
from tests.asr.encoder.pairs import features_for, packed_copy, stock_encoder

LENGTHS = [400, 90, 170, 60]


def trained_with_dropout(**options):
    return stock_encoder(
        torch.float32, dropout=0.1, dropout_att=0.1, subsampling_factor=8, pos_emb_max_len=800, **options
    )


@pytest.mark.slow
def test_a_gpu_gets_one_sync_and_a_third_of_stocks_launches_a_layer_at_any_batch_size():
    pytest.importorskip("triton")
    from nemo_ext.cli.bench.encoder.model import trace_step

    stock = [trained_with_dropout(n_layers=layers) for layers in (1, 2)]
    ours = [packed_copy(each, "triton") for each in stock]
    (stock_one, stock_two), (one, two) = ([trace_step(each, LENGTHS) for each in pair] for pair in (stock, ours))
    assert two.launches - one.launches <= (stock_two.launches - stock_one.launches) / 3
    assert trace_step(ours[0], 10 * LENGTHS).launches == one.launches
    assert two.syncs == 1


def test_a_pass_uploads_once():
    class Uploads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            is_from_the_host = any(isinstance(each, torch.Tensor) and each.is_cpu for each in tree_leaves(args))
            self.count += is_from_the_host and isinstance(result, torch.Tensor) and result.is_meta
            return result

    pytest.importorskip("triton")
    stock = trained_with_dropout(subsampling_conv_chunking_factor=2).to("meta")
    with Uploads() as uploads:
        features = torch.empty(4, 11, 400, device="meta")
        encode(stock, features, torch.tensor(LENGTHS), backend="triton", recompute=True)[0].sum().backward()
    assert uploads.count == 1


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("subsampling", ["dw_striding", "striding"])
def test_all_that_is_kept_is_less_than_subsamplings_first_activation(backend, subsampling):
    stock = trained_with_dropout(n_layers=1, feat_in=64, subsampling=subsampling, subsampling_conv_channels=64)
    kept = count_step(packed_copy(stock, backend), Batch(*features_for(stock, [400]))).bytes_kept
    assert kept < 200 * 32 * 64 * 4


def test_with_recompute_a_layer_keeps_little_more_than_its_input():
    kept = []
    for layers in (1, 3):
        ours = packed_copy(trained_with_dropout(n_layers=layers), recompute=True)
        kept.append(count_step(ours, Batch(*features_for(ours, [800]))).bytes_kept)
    one_input = 100 * 12 * 4
    assert one_input <= (kept[1] - kept[0]) / 2 < 1.1 * one_input


@pytest.mark.slow
def test_the_benchmark_prints_and_saves_every_part(monkeypatch, tmp_path, capsys, set_threads):
    from nemo_ext.cli.bench.encoder import measure as encoder
    from nemo_ext.cli.bench.encoder import suite as encoder_suite

    for name, value in {"feat_in": 16, "d_model": 16, "n_heads": 2, "subsampling_conv_channels": 8}.items():
        monkeypatch.setitem(encoder.FAST_CONFORMER_LARGE, name, value)
    monkeypatch.delitem(encoder.SECONDS, "full")
    monkeypatch.setattr(encoder_suite, "keep_allocator_warm", lambda: False)
    monkeypatch.setattr("nemo_ext.cli.bench.encoder.model.GPU_SECONDS", {"two rows": (3.0, 1.0)})
    arguments = ["--layers", "1", "--rounds", "1", "--threads", "1", "--minutes", "1"]
    arguments += ["--only", *PARTS, "--skip", "compile"]
    main(["bench", "encoder", *arguments, "--json", str(tmp_path / "encoder.json")])
    saved = json.loads((tmp_path / "encoder.json").read_text())
    assert saved["tables"] in capsys.readouterr().out
    assert len(saved["results"]["timings"]) == 5 + 3 and saved["results"]["tenfold"]["time"]["median"] > 0
    flops = {each["by"]: each["counts"]["flops"] for each in saved["results"]["counts"]}
    assert flops["packed"] < flops["packed, `recompute`"] < flops["stock"]
    diarizer = saved["results"]["sortformer"]
    assert 0 < diarizer["our_bytes_kept"] < diarizer["stock_bytes_kept"]
    assert [each["minutes"] for each in saved["results"]["long"]] == [0.1, 1]
    assert "Modelled, not measured" in saved["tables"] and saved["results"]["h100"][0]["batch"] == "two rows"
