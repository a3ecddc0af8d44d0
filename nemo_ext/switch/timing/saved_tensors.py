"""The bytes that autograd has saved for a backward pass."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor


class _Saved:
    """Only the graph holds this, so it dies when backward no longer needs the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()  # With its `grad_fn`, an output would keep its own graph alive.


class SavedTensors(torch.autograd.graph.saved_tensors_hooks):
    """Follows the tensors that autograd saves within the block. It uses no dispatch mode, so it suits any job."""

    def __init__(self) -> None:
        super().__init__(self._pack, lambda saved: saved.tensor)
        self._saved: weakref.WeakSet[_Saved] = weakref.WeakSet()

    def bytes_alive(self, besides: Iterable[Tensor]) -> int:
        """Each storage counts once. Those of `besides`, such as the weights, do not count."""
        sizes, excluded = _storage_sizes(saved.tensor for saved in self._saved), _storage_sizes(besides)
        return sum(size for address, size in sizes.items() if address not in excluded)

    def _pack(self, tensor: Tensor) -> _Saved:
        self._saved.add(saved := _Saved(tensor))
        return saved


def _storage_sizes(tensors: Iterable[Tensor]) -> dict[int, int]:
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}
