"""Copying the tensors of a batch to a device on one thread, for use on another."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from nemo_ext.ops.devices import side_stream

Convert = Callable[[Any], Any]


@dataclasses.dataclass
class Transfer:
    """A batch whose copy may still be under way."""

    batch: Any
    _copied: torch.cuda.Event | None = None
    _tensors: list[Tensor] = dataclasses.field(default_factory=list)

    @classmethod
    def start(cls, batch: Any, device: torch.device) -> "Transfer":
        """Begin the copy. On CUDA it goes through pinned memory, on a side stream.

        An object with a `to` of its own may keep some tensors on the CPU, so it is left for `move_objects`.
        """
        if device.type != "cuda":
            return cls(map_tensors(batch, lambda tensor: tensor.to(device), _unchanged))
        tensors = []

        def upload(tensor: Tensor) -> Tensor:
            if tensor.device == device:
                return tensor
            if tensor.device.type == "cpu" and tensor.layout == torch.strided:
                tensor = _pinned(tensor)
            tensors.append(tensor.to(device, non_blocking=True))
            return tensors[-1]

        stream = side_stream(device, "batches")
        with torch.cuda.device(device), torch.cuda.stream(stream):
            return cls(map_tensors(batch, upload, _unchanged), stream.record_event(), tensors)

    def finish(self) -> Any:
        """The batch, safe to use on the caller's current stream. Does not block the host."""
        if self._copied is not None and self._tensors:
            stream = torch.cuda.current_stream(self._tensors[0].device)
            stream.wait_event(self._copied)
            for tensor in self._tensors:
                # Otherwise the allocator would give the memory to the next copy while this stream still reads it.
                if tensor.layout == torch.strided:
                    tensor.record_stream(stream)
        return self.batch


def move_objects(batch: Any, device: torch.device) -> Any:
    """Call the `to` of each object that has one, as Lightning would."""
    return map_tensors(batch, _unchanged, lambda each: each if (moved := each.to(device)) is None else moved)


def _unchanged(value: Any) -> Any:
    return value


def _pinned(tensor: Tensor) -> Tensor:
    # `pin_memory()` keeps the strides, and so fails on an expanded tensor.
    return tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def map_tensors(batch: Any, convert: Convert, movable: Convert | None = None) -> Any:
    """Apply `convert` to each tensor in nested tuples, lists, mappings and dataclasses.

    Containers keep their type and are never changed in place. One with nothing converted is returned as it is.

    Args:
        movable: if given, it is applied instead to each object that has a `to` method of its own.
    """
    if isinstance(batch, Tensor):
        return convert(batch)
    if isinstance(batch, PackedSequence):  # Its `batch_sizes` must stay on the CPU.
        data, sorted_indices, unsorted_indices = map_tensors((batch[0], batch[2], batch[3]), convert)
        return PackedSequence(data, batch.batch_sizes, sorted_indices, unsorted_indices)
    if movable is not None and callable(getattr(type(batch), "to", None)):
        return movable(batch)
    if isinstance(batch, Mapping):
        changes = _changes(batch, convert, movable)
        return _updated_mapping(batch, changes) if changes else batch
    if isinstance(batch, (tuple, list)):
        changes = _changes(dict(enumerate(batch)), convert, movable)
        if not changes:
            return batch
        items = [changes.get(index, item) for index, item in enumerate(batch)]
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        changes = _changes(
            {field.name: getattr(batch, field.name, None) for field in dataclasses.fields(batch)}, convert, movable
        )
        if changes:
            batch = copy.copy(batch)
        for name, value in changes.items():
            object.__setattr__(batch, name, value)  # Also right for frozen classes, and skips `__post_init__`.
    return batch


def _changes(items: Mapping[Any, Any], convert: Convert, movable: Convert | None) -> dict[Any, Any]:
    return {key: new for key, old in items.items() if (new := map_tensors(old, convert, movable)) is not old}


def _updated_mapping(mapping: Any, changes: dict[Any, Any]) -> Any:
    if not isinstance(mapping, MutableMapping):
        return type(mapping)({**mapping, **changes})
    updated = copy.copy(mapping)
    for key, value in changes.items():
        updated[key] = value
    return updated
