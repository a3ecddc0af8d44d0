"""Convolutional subsampling of rows that lie end to end, with enough zeros between them to stand for padding."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from nemo_ext.ops.packed.kernels import Affine, Kernels
from nemo_ext.ops.packed.layout import runs, scattered, starts_of, to_device
from nemo_ext.ops.packed.reference import halve, rectify


class Stage(NamedTuple):
    """A 3 x 3 convolution of stride 2, a pointwise one if that was depthwise, and a ReLU."""

    strided: Affine
    pointwise: Affine | None


def halved(lengths: np.ndarray, padding: int, times: int = 1) -> np.ndarray:
    """The lengths after `times` stages. `padding` is 2 if they are causal, else 1."""
    for _ in range(times):
        lengths = (lengths + padding) // 2
    return lengths


def subsample(features: Tensor, lengths: np.ndarray, stages: Sequence[Stage], padding: int, kernels: Kernels) -> Tensor:
    """`[batch, mels, time]` to packed frames of `channels * bands`, in the dtype of the weights."""
    (batch, mels, time), device = features.shape, features.device
    # A spare output frame for each row keeps the next row aligned with every stride, and out of the kernel's reach.
    extents = halved(lengths, padding, len(stages)) + 1

    def places(stage: int) -> np.ndarray:
        return runs(starts_of(extents) << (len(stages) - stage), halved(lengths, padding, stage))

    def gaps(stage: int) -> Tensor:
        is_gap = np.ones(extents.sum() << (len(stages) - stage), bool)
        is_gap[places(stage)] = False
        return to_device(np.flatnonzero(is_gap), device)

    valid = to_device(runs(np.arange(batch) * time, lengths), device)
    x = features.mT.reshape(-1, mels).index_select(0, valid).to(stages[0].strided.weight.dtype)
    x = scattered(x, to_device(places(0), device), int(extents.sum()) << len(stages))
    is_fused = len(stages) > 1
    for done, (strided, pointwise) in list(enumerate(stages, 1))[is_fused:]:
        if is_fused and done == 2:
            x = kernels.stem(x, stages[0].strided, strided, gaps(1), padding)
        else:
            x = halve(x if is_fused else x[..., None], strided, padding)
        if pointwise is not None:
            x = F.linear(x, pointwise.weight.flatten(1), pointwise.bias)
        x = rectify(x, gaps(done))
    return x.mT.index_select(0, to_device(places(len(stages)), device)).flatten(1)


def pieces(lengths: np.ndarray, most_frames: int) -> list[slice]:
    """Runs of rows that each start within one span of `most_frames`."""
    spans = starts_of(lengths) // max(most_frames, 1)
    edges = [0, *(np.flatnonzero(np.diff(spans)) + 1).tolist(), len(lengths)]
    return [slice(start, end) for start, end in pairwise(edges)]
