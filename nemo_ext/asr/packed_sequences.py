"""Between padded batches and the packed ones that NeMo hands to `forward_packed` after release 3.0."""

import dataclasses
from importlib import import_module
from typing import Any

import torch
from torch import Tensor


def padded_rows(packed: Tensor, lengths: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Rows laid end to end, `[total, …]`, as `[batch, width, …]`; and which places of that they fill."""
    is_valid = torch.arange(width, device=packed.device) < lengths.unsqueeze(1)
    padded = packed.new_zeros((len(lengths), width, *packed.shape[1:]))
    padded[is_valid] = packed
    return padded, is_valid


def packed_features(features: Tensor, lengths: Tensor, pad_value: float) -> Any:
    """`[batch, mels, frames]` in NeMo's container."""
    pack = import_module("nemo.collections.asr.parts.packed_sequence").pack_encoder_output
    return dataclasses.replace(pack(features.transpose(1, 2), lengths), padding_value=pad_value)
