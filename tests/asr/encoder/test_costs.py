import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_ext.asr.encoder.packed_pass import encode
from nemo_ext.cli.bench.encoder.measure import flops_and_bytes_kept
from nemo_ext.cli.bench.encoder.models import Batch
from tests.asr.encoder.pairs import features_for, packed_copy, stock_encoder

LENGTHS = [400, 90, 170, 60]


def trained_with_dropout(**options):
    return stock_encoder(
        torch.float32, dropout=0.1, dropout_att=0.1, subsampling_factor=8, pos_emb_max_len=800, **options
    )


@pytest.mark.slow
def test_a_gpu_gets_one_sync_and_a_third_of_stocks_launches_a_layer_at_any_batch_size():
    pytest.importorskip("triton")
    from nemo_ext.cli.bench.encoder.h100 import trace_step

    stock = [trained_with_dropout(n_layers=layers) for layers in (1, 2)]
    ours = [packed_copy(each, "triton") for each in stock]
    (stock_one, stock_two), (one, two) = ([trace_step(each, LENGTHS) for each in pair] for pair in (stock, ours))
    assert two.launches - one.launches <= (stock_two.launches - stock_one.launches) / 3
    assert trace_step(ours[0], 10 * LENGTHS).launches == one.launches
    assert two.host_syncs == 1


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
    kept = flops_and_bytes_kept(packed_copy(stock, backend), Batch(*features_for(stock, [400])))[1]
    assert kept < 200 * 32 * 64 * 4


def test_with_recompute_a_layer_keeps_little_more_than_its_input():
    kept = []
    for layers in (1, 3):
        ours = packed_copy(trained_with_dropout(n_layers=layers), recompute=True)
        kept.append(flops_and_bytes_kept(ours, Batch(*features_for(ours, [800])))[1])
    one_input = 100 * 12 * 4
    assert one_input <= (kept[1] - kept[0]) / 2 < 1.1 * one_input
