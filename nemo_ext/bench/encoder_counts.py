"""What an encoder's step computes, launches and keeps. None of it depends on the machine."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from nemo.collections.asr.modules import ConformerEncoder
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.flop_counter import flop_registry

from nemo_ext.bench.encoder import Batch, backward, forward

aten = torch.ops.aten
_MATRIX_PRODUCTS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.baddbmm_)
_ONLY_BOOKKEEPING = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "_local_scalar_dense")


@dataclass(frozen=True)
class StepCounts:
    """A launch is a torch operation that computes. Neither launches nor FLOPs include the CPU's numba kernels."""

    flops: int
    bytes_kept: int
    launches: int
    host_syncs: int


class _Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops = self.launches = 0
        self._allocated: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten" and not func.is_view:
            self.flops += _flops(func.overloadpacket, args, result)
            self.launches += not func.__name__.startswith(_ONLY_BOOKKEEPING)
            given = _storages((args, kwargs))
            self._allocated |= {storage: size for storage, size in _storages(result).items() if storage not in given}
        return result

    def bytes_alive(self) -> int:
        """Whatever holds them: saved tensors, a function's context or a closure."""
        return sum(size for storage, size in self._allocated.items() if not storage.expired())


def _storages(values: Any) -> dict[StorageWeakRef, int]:
    storages = [leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}


def _flops(operation: Any, args: Any, result: Any) -> int:
    if operation in _MATRIX_PRODUCTS:
        return 2 * result.numel() * args[-1].shape[-2]
    if operation is aten.convolution:
        return flop_registry[operation](*args, out_val=result)
    if operation is aten.convolution_backward:
        # Each of the two gradients costs a forward pass. Torch's own formula overlooks groups.
        gradient, _, weight, *_, needed = args
        return 2 * gradient.numel() * (weight.numel() // len(weight)) * sum(needed[:2])
    return 0


def count_step(
    encoder: ConformerEncoder, batch: Batch, lengths: list[int], autocast: torch.dtype | None = None
) -> StepCounts:
    """Run a training step on CPU tensors. The syncs that it counts are reads of the lengths, which get `lengths`."""
    watched = batch.lengths.clone()
    watched.tolist = read_lengths = mock.Mock(return_value=lengths)  # type: ignore[method-assign]
    with _Tally() as tally:
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            encoded = forward(encoder.train(), Batch(batch.features, watched))
        kept = tally.bytes_alive()
        backward(encoder, encoded)
    return StepCounts(tally.flops, kept, tally.launches, read_lengths.call_count)


def count_as_on_gpu(encoder: ConformerEncoder, batch: Batch, autocast: torch.dtype | None) -> StepCounts:
    """`count_step` on tensors that hold no values, so it computes nothing, and any other sync is an error."""
    lengths = batch.lengths.tolist()
    with FakeTensorMode(allow_non_fake_inputs=True), mock.patch("torch.nn.functional.dropout", _fused_dropout):
        fake = Batch(torch.empty(batch.features.shape), torch.empty(len(lengths), dtype=torch.int64))
        return count_step(encoder, fake, lengths, autocast)


def _fused_dropout(x: Tensor, rate: float, training: bool, inplace: bool) -> Tensor:
    """As on CUDA: one launch, and a mask of bytes. Elsewhere torch takes three launches and keeps floats."""
    return torch.native_dropout(x, rate, True)[0] if training and rate else x


class _ProductRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[str, Callable[[], object]] = {}
        self.repeats: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _MATRIX_PRODUCTS:
            shapes = f"{func} {[(each.shape, each.stride()) for each in args]}"
            self.repeats[shapes] += 1
            if shapes not in self.calls:
                operands, options = tree_map(_copied, (args, kwargs or {}))
                self.calls[shapes] = functools.partial(func, *operands, **options)
        return func(*args, **(kwargs or {}))


def _copied(value: object) -> object:
    return value.detach().clone() if isinstance(value, Tensor) else value


def products_of(work: Callable[[], object]) -> Callable[[], None]:
    """A function that repeats the matrix products of `work` and nothing else, on one set of operands for each shape."""
    with _ProductRecorder() as recorder:
        work()

    def repeat() -> None:
        for shapes in recorder.repeats.elements():
            recorder.calls[shapes]()

    return repeat
