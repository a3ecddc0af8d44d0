"""Counting what a call on real tensors asks of a GPU. `measuring.counts` cannot: these shapes depend on values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_aten = torch.ops.aten
_READING = (_aten._local_scalar_dense, _aten.nonzero, _aten.masked_select, _aten._unique2, _aten.equal)
_READING_IN_PYTHON = (Tensor.tolist, Tensor.numpy)


@dataclass
class Demands:
    """A sync is any read of a tensor's values, a boolean index included, except a number just drawn on the host."""

    host_syncs: int = 0
    bytes_allocated: int = 0
    flops: int = 0  # Of matrix products, convolutions and attention.


class _Operations(TorchDispatchMode):
    def __init__(self, demands: Demands) -> None:
        super().__init__()
        self.demands = demands
        self._drawn_on_host = torch.empty(1)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self.demands.flops += _flops(func, args, kwargs, result)
        is_read = func.overloadpacket in _READING and args[0].data_ptr() != self._drawn_on_host.data_ptr()
        self.demands.host_syncs += is_read or _indexes_by_mask(func, args)
        if func.overloadpacket is _aten.rand and result.is_cpu and result.numel() == 1:
            self._drawn_on_host = result
        given = _storages(*args, *kwargs.values())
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


def _flops(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    if "scaled_dot_product" in func.__name__:  # Torch has no formula for the CPU's kernel.
        is_backward = "backward" in func.__name__
        queries, keys = args[1:3] if is_backward else args[:2]
        products = 4 if is_backward else 2
        return products * 2 * queries.numel() * keys.shape[2]
    formula = flop_registry.get(func.overloadpacket)
    return formula(*args, **kwargs, out_val=result) if formula else 0


def _indexes_by_mask(func: Any, args: Any) -> bool:
    if func.overloadpacket not in (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_):
        return False
    is_fill = func.overloadpacket is not _aten.index and args[2].numel() == 1  # Torch runs that as `masked_fill_`.
    return not is_fill and any(index is not None and index.dtype == torch.bool for index in args[1])


def _storages(*values: Any) -> dict[int, int]:
    leaves = (leaf for value in values for leaf in (value if isinstance(value, list | tuple) else (value,)))
    storages = (leaf.untyped_storage() for leaf in leaves if isinstance(leaf, Tensor))
    return {storage.data_ptr(): storage.nbytes() for storage in storages}
