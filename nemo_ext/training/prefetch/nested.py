"""Reaching the tensors inside a batch."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Convert = Callable[[Any], Any]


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
