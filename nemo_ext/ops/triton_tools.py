"""Declaring and launching Triton kernels. Every launch passes through here, so that it can be counted or replayed."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor


class Launch(NamedTuple):
    """The kernel takes `outputs`, the only tensors it writes, then `inputs`, then the compile-time `constants`."""

    kernel: Any
    programs: int
    outputs: tuple[Tensor, ...]
    inputs: tuple[Any, ...]
    constants: dict[str, Any]


_records: list[list[Launch]] = []


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` that specialises on upper-case arguments only: sizes and alignments change with every batch."""
    run_time = [name for name in inspect.signature(function).parameters if not name.isupper()]
    return triton.jit(function, do_not_specialize=run_time, do_not_specialize_on_alignment=run_time)


def launch(kernel: Any, programs: int, outputs: tuple[Tensor, ...], *inputs: Any, **constants: Any) -> None:
    """Run on the outputs' device and its current stream. The grid is flat: its other axes end at 65,535."""
    constants.setdefault("enable_fp_fusion", True)  # Triton's default differs between releases
    for record in _records:
        record.append(Launch(kernel, programs, outputs, inputs, constants))
    device = outputs[0].device
    if device.type != "meta":
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            kernel[(programs,)](*outputs, *inputs, **constants)


@contextmanager
def recorded_launches() -> Iterator[list[Launch]]:
    """Collect the launches made in the block. On `meta` tensors that needs no GPU."""
    _records.append([])
    try:
        yield _records[-1]
    finally:
        _records.pop()


def blocks(size: int, block: int) -> int:
    return -(-size // block)
