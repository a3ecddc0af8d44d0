"""Declaring and launching Triton kernels. Every launch passes through here, so that it can be counted or replayed."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl

from nemo_ext.ops import dropout


class Launch(NamedTuple):
    """The kernel takes `outputs`, the only tensors it writes, then `inputs`, then the compile-time `constants`."""

    kernel: Any
    programs: int
    outputs: tuple[Any, ...]
    inputs: tuple[Any, ...]
    constants: dict[str, Any]


_records: list[list[Launch]] = []


# Annotates a pointer whose alignment changes with the batch, such as a view into a larger tensor. Triton's compiler
# accepts only its own types as annotations, so this is an alias of one that its launcher ignores.
AnyAddress: TypeAlias = tl.dtype

_STRIDE, _SPARE_BITS = tl.constexpr(dropout.STRIDE), tl.constexpr(32 - dropout.BITS)
_FIRST_FACTOR, _SECOND_FACTOR = tl.constexpr(dropout.FIRST_FACTOR), tl.constexpr(dropout.SECOND_FACTOR)


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, set up so that a new batch shape never causes a recompile.

    It specialises on upper-case arguments, and on the alignment of those annotated `tl.tensor`, which vectorised
    loads need. It does not specialise on sizes or on `AnyAddress`.
    """
    parameters = inspect.signature(function).parameters.values()
    run_time = [each.name for each in parameters if not each.name.isupper() and each.annotation is not tl.tensor]
    return triton.jit(function, do_not_specialize=run_time, do_not_specialize_on_alignment=run_time)


@triton.jit
def hash32(bits: tl.tensor) -> tl.tensor:
    """`dropout.hash32`, of uint32."""
    bits = (bits ^ (bits >> 16)) * _FIRST_FACTOR
    bits = (bits ^ (bits >> 15)) * _SECOND_FACTOR
    return bits ^ (bits >> 15)


@triton.jit
def dropout_bits(key: tl.tensor, column: tl.tensor) -> tl.tensor:
    """What `dropout.keep_mask` compares with its threshold."""
    return (hash32(key + column.to(tl.uint32) * _STRIDE) >> _SPARE_BITS).to(tl.int32)


def launch(kernel: Any, programs: int, outputs: tuple[Any, ...], *inputs: Any, **constants: Any) -> None:
    """Run on the outputs' device and its current stream. The grid is 1-D, since other axes end at 65,535."""
    constants.setdefault("enable_fp_fusion", True)  # Triton's default differs between releases
    for record in _records:
        record.append(Launch(kernel, programs, outputs, inputs, constants))
    first = outputs[0]
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            kernel[(programs,)](*outputs, *inputs, **constants)
    elif not first.is_meta:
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
    """How many blocks cover `size`."""
    return -(-size // block)
