"""Counting what a call on real tensors asks of a GPU. `measuring.counts` cannot: these shapes depend on values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

_aten = torch.ops.aten
_READING = (_aten._local_scalar_dense, _aten.nonzero, _aten.masked_select, _aten._unique2, _aten.equal)
_READING_IN_PYTHON = (Tensor.tolist, Tensor.numpy)


@dataclass
class Demands:
    """A sync is any read of a tensor's values, a boolean index included, even of a tensor that lives on the host."""

    host_syncs: int = 0
    bytes_allocated: int = 0


class _Operations(TorchDispatchMode):
    def __init__(self, demands: Demands) -> None:
        super().__init__()
        self.demands = demands

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.demands.host_syncs += func.overloadpacket in _READING or _indexes_by_mask(func, args)
        given = _storages((args, kwargs))
        self.demands.bytes_allocated += sum(size for address, size in _storages(result).items() if address not in given)
        return result


class _Reads(TorchFunctionMode):
    def __init__(self, demands: Demands) -> None:
        super().__init__()
        self.demands = demands

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.demands.host_syncs += func in _READING_IN_PYTHON
        return func(*args, **(kwargs or {}))


def demands_of(work: Callable[[], object]) -> Demands:
    """`work` must not use inference mode, under which `bool(tensor)` and its like go by unseen."""
    demands = Demands()
    with _Reads(demands), _Operations(demands):
        work()
    return demands


def flops_of(work: Callable[[], object]) -> int:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # It has no formula for the CPU's.
        work()
    return counter.get_total_flops()


def _indexes_by_mask(func: Any, args: Any) -> bool:
    if func.overloadpacket not in (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_):
        return False
    is_fill = func.overloadpacket is not _aten.index and args[2].numel() == 1  # Torch runs that as `masked_fill_`.
    return not is_fill and any(index is not None and index.dtype == torch.bool for index in args[1])


def _storages(values: Any) -> dict[int, int]:
    storages = (leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
    return {storage.data_ptr(): storage.nbytes() for storage in storages}
