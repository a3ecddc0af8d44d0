"""Copying a batch to a device on one thread, for use on another."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nemo_ext.ops.devices import side_stream
from nemo_ext.training.prefetch.nested import map_tensors


@dataclass
class Transfer:
    """A batch whose copy may still be under way."""

    batch: Any
    _copied: torch.cuda.Event | None = None
    _tensors: list[Tensor] = field(default_factory=list)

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
                # Else the allocator would give the memory to the next copy while this stream still reads it.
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
