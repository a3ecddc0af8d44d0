"""`SyncBatchNorm` on two real ranks, where one runs stock's encoder and the other ours.

Torch's `SyncBatchNorm` has no CPU kernels. Stock's ranks get plain ones here, and run torch's own function on them,
so the collectives that ours must meet are the real ones.
"""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm

from tests.asr.encoder.pairs import features_for, loss_of, packed_copy, step, stock_encoder
from tests.support.interpreter import speed_up_interpreter
from tests.support.ranks import launched_once

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("encoder_ranks")]

# Each rank's lengths. The ranks pad to different widths, and the longest outgrows the position table.
CASES = {"ragged": ([70, 31, 9], [20, 18]), "short": ([1, 0], [61, 40]), "empty": ([44, 30], [0])}
SETUPS = [(case, ranks, "torch", "") for case in CASES for ranks in ((0,), (1,), (0, 1))]
SETUPS += [("ragged", (0,), "torch", "recompute")]
SETUPS += [("ragged", (1,), "numba", ""), ("ragged", (0,), "torch", "frozen")]
if not torch.cuda.is_available():
    SETUPS.append(("ragged", (1,), "triton", "recompute"))


def by_channel(values):
    return values[:, None]


def batch_norm_stats(x, eps):
    return x.mean((0, 2)), (x.var((0, 2), correction=0) + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, inverse_deviations, running_mean, running_var, momentum, eps, counts):
    shares, count = counts / counts.sum(), counts.sum()
    mean = shares @ means
    variance = shares @ (inverse_deviations**-2 - eps + (means - mean) ** 2)
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * count / (count - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, inverse_deviation, eps):
    return (x - by_channel(mean)) * by_channel(inverse_deviation * weight) + by_channel(bias)


def batch_norm_backward_reduce(grad, x, mean, inverse_deviation, *_):
    plain, weighted = grad.sum((0, 2)), (grad * (x - by_channel(mean))).sum((0, 2))
    return plain, weighted, weighted * inverse_deviation, plain.clone()


def batch_norm_backward_elemt(grad, x, mean, inverse_deviation, weight, plain, weighted, counts):
    through_statistics = by_channel(plain) + (x - by_channel(mean)) * by_channel(weighted * inverse_deviation**2)
    return (grad - through_statistics / counts.sum()) * by_channel(inverse_deviation * weight)


class SyncBatchNormOnCpu(nn.SyncBatchNorm):
    def forward(self, x):
        self.num_batches_tracked.add_(1)
        tensors = (x, self.weight, self.bias, self.running_mean, self.running_var)
        return SyncBatchNorm.apply(*tensors, self.eps, self.momentum, dist.group.WORLD, dist.get_world_size())


class DataParallelOnCpu(nn.parallel.DistributedDataParallel):
    def _passing_sync_batchnorm_handle(self, module):
        """It only refuses `SyncBatchNorm` on a CPU."""


def train(encoder, batch):
    """This rank's own first step, and then its losses under DDP, whose small buckets go between the norms' sums."""
    first, losses = copy.deepcopy(step(encoder, *batch)), []
    wrapped = DataParallelOnCpu(encoder, bucket_cap_mb=1e-4, broadcast_buffers=False)
    optimizer = torch.optim.SGD(encoder.parameters(), 1e-3)
    for _ in range(3):  # DDP orders its buckets anew after the first.
        optimizer.zero_grad()
        (loss := loss_of(*wrapped(audio_signal=batch[0], length=batch[1]))).backward()
        optimizer.step()
        losses.append(loss.detach())
    return first, losses, encoder.pos_enc.pe.shape


def run_every_setup(world_size):
    dist.init_process_group("gloo", rank=(rank := int(os.environ["LOCAL_RANK"])), world_size=world_size)
    os.environ["TRITON_INTERPRET"] = "1"
    speed_up_interpreter()
    for name, function in list(globals().items()):
        if name.startswith("batch_norm_"):
            setattr(torch, name, function)
    results = {}
    for setup in SETUPS:
        case, our_ranks, backend, option = setup
        stock = stock_encoder(torch.float64 if backend == "torch" else torch.float32)
        stock = nn.SyncBatchNorm.convert_sync_batchnorm(stock)
        if option == "frozen":  # all before the first batch norm, so that its backward pass reduces nothing
            first = stock.layers[0]
            stock.pre_encode.requires_grad_(False), first.requires_grad_(False), first.conv.batch_norm.requires_grad_()
        ours = packed_copy(stock, backend, option == "recompute")
        for layer in stock.layers:
            layer.conv.batch_norm.__class__ = SyncBatchNormOnCpu
        batch = features_for(stock, CASES[case][rank], seed=rank)
        results[setup] = train(ours if rank in our_ranks else copy.deepcopy(stock), batch), train(stock, batch)
    return results


launch = launched_once(run_every_setup)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_each_rank_has_the_gradients_statistics_and_losses_that_it_has_when_both_run_stock(setup):
    for results in launch(2):
        relative, absolute = (0, 1e-8) if setup[2] == "torch" else (1e-4, 1e-4)
        torch.testing.assert_close(*results[setup], rtol=relative, atol=absolute)
