"""Torch's SyncBatchNorm refuses CPU tensors, so the oracle is stock's batch norm over every rank's frames."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_reduce

from tests.asr.encoder.pairs import PATHS, assert_same, features_for, packed_copy, step, stock_encoder
from tests.support.ranks import launched_once

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("encoder_ranks")]

# Each rank's lengths. The ranks pad to different widths, and the longest outgrows the position table.
CASES = {"ragged": ([70, 31, 9], [20, 18]), "short": ([1, 0], [61, 40]), "empty": ([44, 30], [0])}
SETUPS = [(case, path, recompute) for case in CASES for path in PATHS for recompute in (False, True)]


class GatheredBatchNorm(nn.BatchNorm1d):
    """Plain batch norm on the padded frames of both ranks, laid end to end."""

    def forward(self, x):
        frames, rank = x.transpose(1, 2).flatten(0, 1), dist.get_rank()
        counts = [None, None]
        dist.all_gather_object(counts, len(frames))
        before = sum(counts[:rank])
        everyones = all_reduce(F.pad(frames, (0, 0, before, sum(counts[rank + 1 :]))))
        return super().forward(everyones)[before : before + len(frames)].unflatten(0, (len(x), -1)).transpose(1, 2)


def summed_step(encoder, batch):
    """With the gradients of both ranks added up, as DDP does before it divides."""
    result = step(encoder, *batch)
    for weight in encoder.parameters():
        dist.all_reduce(weight.grad, op=dist.ReduceOp.SUM)
    return result | {"table": torch.tensor(encoder.pos_enc.pe.shape)}


def run_every_setup(world_size):
    dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=world_size)
    results = {}
    for case, path, recompute in SETUPS:
        stock = stock_encoder()
        batch = features_for(stock, CASES[case][dist.get_rank()], seed=dist.get_rank())
        ours = packed_copy(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(stock)), path, recompute)
        for layer in stock.layers:
            layer.conv.batch_norm.__class__ = GatheredBatchNorm
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
            step(copy.deepcopy(ours), *batch)
        results[case, path, recompute] = summed_step(ours, batch), summed_step(stock, batch), reduce.call_count
    return results


launch = launched_once(run_every_setup)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_sync_batch_norm_takes_stocks_statistics_and_gradients_over_all_ranks(setup):
    for results in launch(2):
        actual, expected, _ = results[setup]
        assert_same(actual, expected)


def test_every_rank_reduces_once_a_pass_and_twice_a_layer_whatever_its_rows():
    assert {results[setup][2] for results in launch(2) for setup in SETUPS} == {1 + 2 * 2}
