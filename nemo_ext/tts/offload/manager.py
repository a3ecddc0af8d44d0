"""A frozen module whose weights are kept on the host, and copied to a device when they are needed."""

import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from nemo_ext.ops.activation_budget import format_bytes
from nemo_ext.ops.devices import side_stream


@dataclass
class OffloadStats:
    """What one module's moves have cost so far."""

    uploads: int = 0
    evictions: int = 0
    bytes_uploaded: int = 0
    bytes_copied_back: int = 0  # Only weights that were changed or added on the device.
    seconds: float = 0.0


@dataclass
class _Weight:
    tensor: Tensor  # The module's own parameter or buffer, wherever it is now.
    host: Tensor  # Its value, as a view of `block`.
    block: Tensor  # The bytes of a whole host storage, which tied weights share.
    version: int  # `tensor._version` when it last equalled `host`.


class OffloadedModule:
    """Keeps one pinned host copy of a frozen module's parameters and buffers, and uploads it to `device`.

    The module is on the host once this is built. Its parameters stay the same objects throughout, and weights that
    share memory keep sharing it.

    Args:
        module: any module that is not being trained.
        device: where `upload` puts it.
        name: what messages call it.
        leave_alone: submodules that belong to something else too, and must not move.
    """

    def __init__(
        self,
        module: nn.Module,
        device: torch.device | str,
        *,
        name: str | None = None,
        leave_alone: Iterable[nn.Module] = (),
    ) -> None:
        self.module = module
        self.name = name or type(module).__name__
        self.device = torch.empty(0, device=device).device  # Resolves "cuda" to "cuda:N".
        if self.device.type == "cpu":
            raise ValueError(f"cannot offload {self.name} from the CPU, which is the host; give an accelerator.")
        self.on_device = False
        self.pinned = self.device.type != "meta"
        self._leave_alone = {part for shared in leave_alone for part in shared.modules()}
        self._weights: list[_Weight] = []
        self._copier = _Copier(self.device)
        self._stats = OffloadStats()
        self._return_to_host()
        self._stats = OffloadStats()  # Making the host copy is not a move.

    @property
    def nbytes(self) -> int:
        """The device memory that the weights take, with shared memory counted once."""
        return sum(block.nbytes for block in self._blocks())

    @property
    def stats(self) -> OffloadStats:
        """A snapshot of the counters. Waits for an upload in flight."""
        return replace(self._stats, seconds=self._stats.seconds + self._copier.seconds())

    def upload(self) -> None:
        """Put the weights on the device, unless they are there. If they do not fit, all stay on the host."""
        if self.on_device:
            return
        with _plain_tensors():
            self._track_changes()
            blocks = self._blocks()
            copies = self._allocate(blocks)
            self._copier.copy(blocks, copies)
            copy_of = dict(zip(map(id, blocks), copies, strict=True))
            for weight in self._weights:
                _rebind(weight.tensor, _view_like(weight.host, copy_of[id(weight.block)]))
            for part in self._parts():
                if isinstance(part, nn.RNNBase):
                    part.flatten_parameters()  # As `Module.to` would; cuDNN otherwise repacks them on every call.
            self._mark_unchanged()
        self.on_device = True
        self._stats.uploads += 1
        self._stats.bytes_uploaded += self.nbytes

    def evict(self) -> None:
        """Drop the device copy, including one that the module made by moving itself."""
        started = time.perf_counter()
        self._return_to_host()
        if self.on_device:
            self.on_device = False
            self._stats.evictions += 1
            self._stats.seconds += time.perf_counter() - started

    def _return_to_host(self) -> None:
        with _plain_tensors():
            self._track_changes()
            for weight in self._weights:
                if not weight.tensor.is_cpu or weight.tensor.data_ptr() != weight.host.data_ptr():
                    _rebind(weight.tensor, weight.host.detach())
            self._mark_unchanged()

    def _allocate(self, blocks: list[Tensor]) -> list[Tensor]:
        # One allocation a storage: after training has fragmented the cache, a single huge one may not fit.
        copies: list[Tensor] = []
        try:
            for block in blocks:
                copies.append(torch.empty_like(block, device=self.device))
        except torch.cuda.OutOfMemoryError as error:
            fitted = sum(copy.nbytes for copy in copies)
            copies.clear()  # The traceback would keep them alive.
            raise torch.cuda.OutOfMemoryError(
                f"{self.name} ({format_bytes(self.nbytes)}) does not fit on {self.device}: memory ran out after "
                f"{format_bytes(fitted)}. It is still whole on the host. Free device memory or use a smaller model."
            ) from error
        return copies

    def _track_changes(self) -> None:
        """Bring the host copy up to date with weights that were loaded, replaced or added since the last move."""
        known = {id(weight.tensor): weight for weight in self._weights}
        new_blocks: dict[tuple[torch.device, int], Tensor] = {}
        weights = []
        for tensor in self._tensors():
            weight = known.get(id(tensor))
            if weight is None or not _still_describes(weight, tensor):
                storage = (tensor.device, tensor.untyped_storage().data_ptr())
                if storage not in new_blocks:
                    new_blocks[storage] = self._host_block(tensor)
                weight = _Weight(tensor, _view_like(tensor, new_blocks[storage]), new_blocks[storage], tensor._version)
            elif not tensor.is_cpu and tensor._version != weight.version:
                weight.host.copy_(tensor)
                self._stats.bytes_copied_back += tensor.nbytes
            weights.append(weight)
        self._weights = weights

    def _host_block(self, tensor: Tensor) -> Tensor:
        block = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        if not block.is_cpu:
            self._stats.bytes_copied_back += block.nbytes
            block = block.cpu()
        if self.pinned:
            try:
                return block.pin_memory()
            except RuntimeError as error:
                self.pinned = False
                warnings.warn(
                    f"could not pin host memory for {self.name}, so its uploads will be slower: {error}", stacklevel=2
                )
        return block

    def _tensors(self) -> Iterable[Tensor]:
        found: dict[Tensor, Tensor] = {}  # Tensors hash by identity.
        for part in self._parts():
            for slots in (part._parameters, part._buffers):
                for name, tensor in slots.items():
                    if tensor is None:
                        continue
                    if tensor not in found:
                        found[tensor] = _writable_copy(tensor) if tensor.is_inference() else tensor
                    if found[tensor] is not tensor:
                        setattr(part, name, found[tensor])
        return found.values()

    def _parts(self) -> list[nn.Module]:
        return [part for part in self.module.modules() if part not in self._leave_alone]

    def _blocks(self) -> list[Tensor]:
        return list({id(weight.block): weight.block for weight in self._weights}.values())

    def _mark_unchanged(self) -> None:
        for weight in self._weights:
            weight.version = weight.tensor._version


class _Copier:
    """Fills tensors on one device. On CUDA the copies run on a side stream and the host does not wait for them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds = 0.0
        self._untimed: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def copy(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """Copy each source into its target. Work queued on the current stream afterwards sees the result.

        The targets belong to the current stream, not the side stream: the caching allocator keeps a pool for each
        stream, and memory freed into the side stream's pool would be of no use to training.
        """
        if self._device.type != "cuda":
            started = time.perf_counter()
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source)
            self._seconds += time.perf_counter() - started
            return

        current, side = torch.cuda.current_stream(self._device), side_stream(self._device, "weights")
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        side.wait_stream(current)  # Queued kernels may still be using the targets' memory.
        try:
            with torch.cuda.stream(side):
                start.record(side)
                for source, target in zip(sources, targets, strict=True):
                    target.copy_(source, non_blocking=True)
                end.record(side)
        finally:
            current.wait_stream(side)
        self._untimed.append((start, end))

    def seconds(self) -> float:
        """The time all copies so far took. Waits for those in flight."""
        while self._untimed:
            start, end = self._untimed.pop()
            end.synchronize()
            self._seconds += start.elapsed_time(end) / 1000
        return self._seconds


@contextmanager
def _plain_tensors() -> Iterator[None]:
    # Validation hooks run in inference mode, and a weight made there cannot be loaded into afterwards.
    with torch.inference_mode(False), torch.no_grad():
        yield


def _writable_copy(tensor: Tensor) -> Tensor:
    copy = tensor.clone()
    return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy


def _still_describes(weight: _Weight, tensor: Tensor) -> bool:
    if tensor.dtype != weight.host.dtype or tensor.shape != weight.host.shape:
        return False
    return not tensor.is_cpu or tensor.data_ptr() == weight.host.data_ptr()


def _view_like(layout: Tensor, block: Tensor) -> Tensor:
    view = torch.empty(0, dtype=layout.dtype, device=block.device)
    return view.set_(block.untyped_storage(), layout.storage_offset(), layout.shape, layout.stride())


def _rebind(tensor: Tensor, value: Tensor) -> None:
    """Make the object `tensor` hold `value`, so that everything that refers to it follows."""
    if torch._has_compatible_shallow_copy_type(tensor, value):
        tensor.data = value
    else:
        is_parameter = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(value, tensor.requires_grad) if is_parameter else value)
