"""Counting what a step asks of a device: launches, bytes, FLOPs and host syncs, and the memory that it keeps."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Self
from unittest import mock

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_ext.ops.triton_tools import recorded_launches

aten = torch.ops.aten
MATRIX_PRODUCTS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.baddbmm_)
_LAUNCH_NOTHING = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "_local_scalar_dense", "detach", "promote_types")
_OVERWRITE_THEIR_FIRST = (aten.copy_, aten.fill_, aten.zero_, aten.bernoulli_, aten.zeros_like, aten.new_zeros)
_WRITE_BY_INDEX = (aten.index_put_, aten.index_put, aten.index_fill_)
_TAKE_MASKS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_READ_VALUES = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal)


class Launch(NamedTuple):
    """A torch operation that computes, or a Triton kernel. `is_half` says whether its products are in 16 bits."""

    name: str
    bytes_moved: int
    flops: int = 0
    is_half: bool = False
    bytes_written: int = 0


@dataclass(frozen=True)
class Counts:
    """The totals of a `Tally`. FLOPs are those of matrix products, convolutions and attention."""

    launches: int
    host_syncs: int
    bytes_written: int
    bytes_allocated: int
    flops: int


class Tally(TorchDispatchMode):
    """Counts the torch operations that run within it: all of them, or those on one type of device.

    A host sync is any read of a tensor's values, a boolean index included, except of a number just drawn on the host.
    It sees nothing of numba's kernels, and under inference mode it misses `bool(tensor)` and its like.
    """

    def __init__(self, device_type: str | None = None) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self.host_syncs = 0
        self._device_type = device_type
        self._allocated: dict[StorageWeakRef, int] = {}
        self._drawn_on_host: dict[StorageWeakRef, int] = {}
        self._patches = ExitStack()

    def __enter__(self) -> Self:
        for method in ("tolist", "numpy"):
            self._patches.enter_context(self.counting_as_sync(method))
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._patches.close()
        super().__exit__(*exception)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = func.overloadpacket
        if operation in _READ_VALUES or _indexes_by_mask(operation, args):
            self.host_syncs += self._is_counted(args[0]) and _storages(args[0]) != self._drawn_on_host
        if operation is aten._local_scalar_dense and self._device_type == "meta" and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()  # Meta tensors hold no values.
        result = func(*args, **(kwargs or {}))
        if operation is aten.rand and result.is_cpu and result.numel() == 1:
            self._drawn_on_host = _storages(result)
        if func.namespace == "aten" and not func.is_view and self._is_counted(result):
            given = _storages((args, kwargs))
            self._allocated |= {storage: size for storage, size in _storages(result).items() if storage not in given}
            if not operation.__name__.startswith(_LAUNCH_NOTHING):
                self.launches.append(_launch(operation, args, result))
        return result

    def counting_as_sync(self, name: str) -> AbstractContextManager[object]:
        """Count the tensor method `name` as a sync. It is for methods that do not pass through the dispatcher."""
        method = getattr(Tensor, name)

        def counted(tensor: Tensor, **options: Any) -> Any:
            self.host_syncs += self._is_counted(tensor)
            return method(tensor, **options)

        return mock.patch.object(Tensor, name, counted)

    def bytes_alive(self) -> int:
        """The bytes allocated within the block that autograd, a closure or anything else still holds."""
        return sum(size for storage, size in self._allocated.items() if not storage.expired())

    def totals(self) -> Counts:
        return Counts(
            launches=len(self.launches),
            host_syncs=self.host_syncs,
            bytes_written=sum(launch.bytes_written for launch in self.launches),
            bytes_allocated=sum(self._allocated.values()),
            flops=sum(launch.flops for launch in self.launches),
        )

    def _is_counted(self, values: Any) -> bool:
        return self._device_type is None or any(each.device.type == self._device_type for each in _tensors(values))


def count(work: Callable[[], object]) -> Counts:
    with Tally() as tally:
        work()
    return tally.totals()


def count_on_meta(work: Callable[[], object]) -> Counts:
    """Count work on `meta` tensors, which stand for a GPU's. A Triton kernel counts its whole outputs as written."""
    with (
        # Stock acts as on a GPU host only if it sees CUDA, and autocast knows no meta device.
        mock.patch.multiple(torch.cuda, is_available=lambda: True, is_current_stream_capturing=lambda: False),
        mock.patch("torch.amp.autocast", lambda *args, **kwargs: nullcontext()),
        Tally("meta") as tally,
        recorded_launches() as kernels,
    ):
        work()
    tally.launches += [Launch("triton", 0, bytes_written=_nbytes(kernel.outputs)) for kernel in kernels]
    return tally.totals()


def bytes_kept(forward: Callable[[], object]) -> int:
    """The bytes that a forward pass allocates, and that its result keeps alive for the backward pass."""
    with Tally() as tally:
        _graph = forward()
    return tally.bytes_alive()


def bytes_of(values: Any) -> int:
    """The bytes of all the tensors in `values`. A broadcast axis counts once."""
    return sum(
        tensor.element_size()
        * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in _tensors(values)
    )


def _nbytes(values: Any) -> int:
    return sum(tensor.nbytes for tensor in _tensors(values))


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _storages(values: Any) -> dict[StorageWeakRef, int]:
    storages = [tensor.untyped_storage() for tensor in _tensors(values)]
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}


def _indexes_by_mask(operation: Any, args: Any) -> bool:
    if operation not in _TAKE_MASKS:
        return False
    is_fill = operation is not aten.index and args[2].numel() == 1  # Torch runs that as `masked_fill_`.
    return not is_fill and any(index is not None and index.dtype == torch.bool for index in args[1])


def _launch(operation: Any, args: Any, result: Any) -> Launch:
    flops = _flops(operation, args, result)
    is_half = bool(flops) and _tensors(args)[-1].element_size() == 2
    return Launch(operation.__name__, _bytes_moved(operation, args, result), flops, is_half, _nbytes(result))


def _bytes_moved(operation: Any, args: Any, result: Any) -> int:
    """Read plus written."""
    if operation is aten.index_select:
        return 2 * bytes_of(result)
    if operation is aten._fused_adamw_:  # It writes the weights and both moments.
        return bytes_of(args) + 3 * bytes_of(args[0])
    if result is None:  # A `foreach` operation writes its first list in place.
        return bytes_of(args) + bytes_of(args[0])
    if operation in _WRITE_BY_INDEX:
        return 2 * bytes_of(args[2:])
    return bytes_of(args[1:] if operation in _OVERWRITE_THEIR_FIRST else args) + bytes_of(result)


def _flops(operation: Any, args: Any, result: Any) -> int:
    if operation in MATRIX_PRODUCTS:
        return 2 * result.numel() * args[-1].shape[-2]
    if operation is aten.convolution:
        return 2 * result.numel() * math.prod(args[1].shape[1:])
    if operation is aten.convolution_backward:
        # Each of the two gradients costs a forward pass. Torch's own formula overlooks groups.
        gradient, _, weight, *_, needed = args
        return 2 * gradient.numel() * math.prod(weight.shape[1:]) * sum(needed[:2])
    if "scaled_dot_product" in operation.__name__:  # Torch has no formula for the CPU's kernel.
        is_backward = "backward" in operation.__name__
        queries, keys = args[1:3] if is_backward else args[:2]
        products = 4 if is_backward else 2
        return products * 2 * queries.numel() * keys.shape[2]
    return 0
