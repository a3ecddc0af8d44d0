"""A model of what an H100 and its host would spend on a step, for machines without one.

A step takes about the larger of the two times. The model knows nothing of caches or occupancy, and sees no arithmetic
inside a Triton kernel.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensorMode
from triton.runtime.jit import KernelInterface

from nemo_ext.cli.measuring.tally import Launch, Tally, bytes_of
from nemo_ext.cli.measuring.timing import one_thread, take_turns
from nemo_ext.ops.backend import KernelSet

# What an H100 sustains each second at these sizes.
_BYTES, _HALF_FLOPS, _FLOAT_FLOPS = 2.6e12, 500e12, 45e12
# Seconds: the least that a kernel takes on the device, and what Triton's launcher takes on the host.
KERNEL_FLOOR, TRITON_LAUNCHER = 2.5e-6, 12e-6
LIBRARY_LAUNCHER = 4e-6  # a launch from C++, as cuDNN makes them

_FAKE_MODE = FakeTensorMode(allow_non_fake_inputs=True)
_OPTIMIZER_KERNELS = [f"_foreach_{name}_" for name in ("add", "addcdiv", "addcmul", "div", "lerp", "mul")]
_library_listeners: list[Callable[[Sequence[Launch], float], object]] = []  # set while a step is modelled

COLUMNS = {
    "Device, ms": "{stock[device_seconds]:ms} → {ours[device_seconds]:ms}",
    "Speed-up": "{speed_up:×}",
    "Host, ms": "{stock[host_seconds]:ms} → {ours[host_seconds]:ms} ({share[host_seconds]:.2f})",
    "Launches": "{stock[launches]:.0f} → {ours[launches]:.0f}",
}


class Costs(NamedTuple):
    device_seconds: float
    launches: float
    host_syncs: float
    bytes_kept: float = 0
    host_seconds: float = 0

    @classmethod
    def of(cls, tally: Tally) -> "Costs":
        """A launch takes the longer of the times for its bytes and for its FLOPs."""
        seconds = sum(
            KERNEL_FLOOR + max(each.bytes_moved / _BYTES, each.flops / (_HALF_FLOPS if each.is_half else _FLOAT_FLOPS))
            for each in tally.launches
        )
        return cls(seconds, len(tally.launches), tally.host_syncs)


def summarize(stock: Costs, ours: Costs) -> dict[str, Any]:
    """A row for `COLUMNS`."""
    shares = {name: our / their for name, their, our in zip(Costs._fields, stock, ours, strict=True) if their}
    speed_up = stock.device_seconds / ours.device_seconds
    return {"stock": stock._asdict(), "ours": ours._asdict(), "share": shares, "speed_up": speed_up}


@contextmanager
def traced() -> Iterator[Tally]:
    """New tensors in the block hold no values, so it computes nothing, and any host sync is an error."""
    with FakeTensorMode(allow_non_fake_inputs=True), _tally_with_kernels() as tally:
        yield tally


def fake_tensor(*shape: int) -> Tensor:
    """A tensor for `trace` that holds no values. Nor does anything computed from it."""
    with _FAKE_MODE:
        return torch.empty(shape)


def trace(step: Callable[[], object]) -> Costs:
    """The costs of a step whose large inputs come from `fake_tensor`. Unlike in `traced`, it may read its lengths."""
    with _every_cell_is_nonzero():
        warm_up(step)
        with _tally_with_kernels() as tally, tally.counting_as_sync("nonzero"):
            step()
    return Costs.of(tally)


def library_launches(launches: Sequence[Launch], host_seconds_each: float = LIBRARY_LAUNCHER) -> None:
    """Charge the step that is being modelled for kernels that cannot run here."""
    for listener in _library_listeners:
        listener(launches, host_seconds_each)


def warm_up(step: Callable[[], object]) -> None:
    """Run a step without counting it, since a module's first call also compares it with stock's."""
    with _intercepted_launches(lambda *_: None, lambda *_: None):
        step()


def host_seconds(steps: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The least CPU time of each step. Its tensors must be so small that only Python and the dispatcher are left."""
    charges: list[float] = []

    def cpu_seconds(step: Callable[[], object]) -> float:
        charges.clear()
        started = time.process_time()
        step()
        return time.process_time() - started + sum(charges)

    with _every_cell_is_nonzero():
        for step in steps.values():
            warm_up(step)
    with (
        _intercepted_launches(
            on_triton=lambda *_: charges.append(TRITON_LAUNCHER),
            on_library=lambda launches, seconds_each: charges.append(seconds_each * len(launches)),
        ),
        _convolutions_that_only_allocate(),
        _updates_that_do_nothing(),
        _every_cell_is_nonzero(),
        one_thread(),  # Idle threads spin, which would count as CPU time.
    ):
        seconds = take_turns({name: partial(cpu_seconds, step) for name, step in steps.items()}, rounds=rounds)
    return {name: min(own) for name, own in seconds.items()}


@contextmanager
def cuda_autocast() -> Iterator[None]:
    """Bfloat16 autocast on CPU tensors, with CUDA's float32 norms and softmax, and its dropout of one launch."""
    layer_norm, softmax = F.layer_norm, torch.softmax

    def widened(x: Tensor) -> Tensor:
        return x.float() if torch.is_autocast_enabled("cpu") else x

    def float_softmax(x: Tensor, dim: int) -> Tensor:
        return softmax(x, dim, dtype=torch.float32 if torch.is_autocast_enabled("cpu") else None)

    def fused_dropout(x: Tensor, rate: float, training: bool, inplace: bool = False) -> Tensor:
        return torch.native_dropout(x, rate, True)[0] if training and rate else x

    with (
        torch.autocast("cpu", torch.bfloat16),
        mock.patch.object(F, "layer_norm", lambda x, *args, **kwargs: layer_norm(widened(x), *args, **kwargs)),
        mock.patch.object(torch, "softmax", float_softmax),
        mock.patch.object(F, "dropout", fused_dropout),
    ):
        yield


@contextmanager
def _tally_with_kernels() -> Iterator[Tally]:
    """A tally that also gets the launches of Triton and of libraries."""
    with (
        Tally() as tally,
        _intercepted_launches(
            on_triton=lambda kernel, args: tally.launches.append(Launch(kernel.fn.__name__, bytes_of(args))),
            on_library=lambda launches, _: tally.launches.extend(launches),
        ),
    ):
        yield tally


@contextmanager
def _intercepted_launches(
    on_triton: Callable[[Any, Any], object], on_library: Callable[[Sequence[Launch], float], object]
) -> Iterator[None]:
    """Our ops choose Triton's kernels without probing them, and each launch calls a listener instead of running."""
    with (
        mock.patch.object(
            KernelSet, "kernels", lambda op, backend, *_: op.reference if backend == "torch" else op._load("triton")
        ),
        mock.patch.object(KernelInterface, "__getitem__", lambda kernel, _: lambda *args, **_: on_triton(kernel, args)),
        mock.patch(f"{__name__}._library_listeners", [on_library]),
    ):
        yield


@contextmanager
def _convolutions_that_only_allocate() -> Iterator[None]:
    """A CPU runs a small depthwise convolution one channel at a time, which would count against stock's host."""

    def forward(x: Tensor, weight: Tensor, bias: Any, strides: list[int], paddings: list[int], *_: Any) -> Tensor:
        axes = zip(x.shape[2:], weight.shape[2:], strides, paddings, strict=True)
        sizes = [(size + 2 * padding - taps) // stride + 1 for size, taps, stride, padding in axes]
        return x.new_zeros(len(x), len(weight), *sizes)

    def backward(grad: Tensor, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
        return torch.zeros_like(x), torch.zeros_like(weight), weight.new_zeros(len(weight))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("convolution", forward, "CPU")
        library.impl("convolution_backward", backward, "CPU")
        yield


@contextmanager
def _updates_that_do_nothing() -> Iterator[None]:
    """A CPU runs an optimizer's kernels one tensor at a time, which would also count against stock's host."""
    with ExitStack() as patches:
        for name in (*_OPTIMIZER_KERNELS, "_foreach_sqrt", "_fused_adamw_"):
            patches.enter_context(mock.patch.object(torch, name, lambda tensors, *_, **__: tensors))
        yield


def _every_cell_is_nonzero() -> Any:
    """No Triton kernel runs, so the joint's mask of cells holds garbage. Take the worst case: all are kept."""
    return mock.patch.object(Tensor, "nonzero", lambda mask: torch.arange(len(mask))[:, None])
