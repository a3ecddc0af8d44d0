"""Keeping DDP's ranks on one path under `SyncBatchNorm`.

Both paths make the same collectives there, but in the backward pass those fall at other places among DDP's own. So a
rank may run packed only if all do. The vote is stock's all-reduce of the longest input, in which a rank on stock's code
takes part without knowing.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

_FOR_PACKED = -1  # No length is negative.


def must_agree(encoder: Any) -> bool:
    is_in_ddp = DistributedDataParallel._active_ddp_module is not None and torch.is_grad_enabled()
    return is_in_ddp and dist.get_world_size() > 1 and has_synced_norms(encoder)


def has_synced_norms(encoder: Any) -> bool:
    norms = (layer._modules["conv"]._modules["batch_norm"] for layer in encoder.layers)
    return any(isinstance(norm, nn.SyncBatchNorm) and norm.training for norm in norms)


def dissent(encoder: Any, time: int, device: torch.device) -> str | None:
    """Why not all ranks run packed. This stands for stock's all-reduce, which the pass must then leave out."""
    if not encoder.sync_max_audio_length:
        return "under SyncBatchNorm the ranks must agree, and without sync_max_audio_length they cannot"
    vote = torch.full(
        (1,), time if time > encoder.max_audio_length else _FOR_PACKED, dtype=torch.float32, device=device
    )
    dist.all_reduce(vote, op=dist.ReduceOp.MAX)
    if (longest := int(vote)) > encoder.max_audio_length:
        encoder.set_max_audio_length(longest)
        return "the table of positions grows in this step"
    return None if longest == _FOR_PACKED else "another rank does, and under SyncBatchNorm they must agree"
