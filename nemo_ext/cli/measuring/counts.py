"""Counting what a step would ask of a GPU. It runs on `meta` tensors, so it needs none."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_ext.ops.triton_tools import recorded_launches

_LAUNCHES_NOTHING = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "detach")


@dataclass
class Counts:
    """A launch is a torch operation that computes, or a Triton kernel; a kernel counts its whole outputs as written."""

    launches: int = 0
    bytes_written: int = 0
    host_syncs: int = 0


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Meta tensors hold no values: `.item()` is answered here, and every other way of reading one raises.
        if func is torch.ops.aten._local_scalar_dense.default:
            self.counts.host_syncs += 1
            return torch.zeros((), dtype=args[0].dtype).item()
        result = func(*args, **(kwargs or {}))
        written = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_meta]
        if written and not func.is_view and not func.__name__.startswith(_LAUNCHES_NOTHING):
            self.counts.launches += 1
            self.counts.bytes_written += sum(tensor.nbytes for tensor in written)
        return result


def count(work: Callable[[], object]) -> Counts:
    with (
        # Stock acts as on a GPU host only if it sees CUDA, and autocast knows no meta device.
        mock.patch.multiple(torch.cuda, is_available=lambda: True, is_current_stream_capturing=lambda: False),
        mock.patch("torch.amp.autocast", lambda *args, **kwargs: nullcontext()),
        _Counter() as counter,
        recorded_launches() as launches,
    ):
        work()
    counter.counts.launches += len(launches)
    counter.counts.bytes_written += sum(output.nbytes for launch in launches for output in launch.outputs)
    return counter.counts
