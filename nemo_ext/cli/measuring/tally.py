"""Counting a step's launches, bytes and FLOPs, and what it keeps alive."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
MATRIX_PRODUCTS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.baddbmm_)
_ONLY_BOOKKEEPING = (
    "empty",
    "new_empty",
    "_unsafe_view",
    "lift_fresh",
    "_local_scalar_dense",
    "detach",
    "promote_types",
)
_OVERWRITE_THEIR_FIRST = (aten.copy_, aten.fill_, aten.zero_, aten.bernoulli_, aten.zeros_like, aten.new_zeros)
_WRITE_BY_INDEX = (aten.index_put_, aten.index_put, aten.index_fill_)


class Launch(NamedTuple):
    """A torch operation that computes, or a Triton kernel. `is_half` says whether its products are in 16 bits."""

    name: str
    bytes_moved: int
    flops: int = 0
    is_half: bool = False


class Tally(TorchDispatchMode):
    """Lists the torch operations that run within it. It sees nothing of numba's kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self._allocated: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten" and not func.is_view:
            given = _storages((args, kwargs))
            self._allocated |= {storage: size for storage, size in _storages(result).items() if storage not in given}
            if not func.__name__.startswith(_ONLY_BOOKKEEPING):
                operation = func.overloadpacket
                flops = _flops(operation, args, result)
                is_half = bool(flops) and _tensors(args)[-1].element_size() == 2
                self.launches.append(Launch(operation.__name__, _traffic(operation, args, result), flops, is_half))
        return result

    def bytes_alive(self) -> int:
        """Of those allocated within it, whatever holds them: saved tensors, a function's context or a closure."""
        return sum(size for storage, size in self._allocated.items() if not storage.expired())


def bytes_of(values: Any) -> int:
    """A broadcast axis counts once."""
    return sum(
        tensor.element_size()
        * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in _tensors(values)
    )


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _storages(values: Any) -> dict[StorageWeakRef, int]:
    storages = [tensor.untyped_storage() for tensor in _tensors(values)]
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}


def _traffic(operation: Any, args: Any, result: Any) -> int:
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
    return 0
