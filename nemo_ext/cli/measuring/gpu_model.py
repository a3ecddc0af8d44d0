"""A model of what an H100 and its host would spend on a step, for machines without one.

A step takes about the larger of the two times. The model knows nothing of caches or occupancy, and sees no arithmetic
inside a Triton kernel.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from nemo_ext.cli.measuring.tally import Launch, Tally, bytes_of
from nemo_ext.ops.backend import KernelSet

# What an H100 sustains at these sizes, a second.
BYTES, HALF_FLOPS, FLOAT_FLOPS = 2.6e12, 500e12, 45e12
# Seconds: the least that a kernel takes on the device, and what Triton's launcher takes on the host.
KERNEL_FLOOR, TRITON_LAUNCHER = 2.5e-6, 12e-6
LIBRARY_LAUNCHER = 4e-6  # a launch from C++, as cuDNN makes them

_HOLLOW = FakeTensorMode(allow_non_fake_inputs=True)
_OPTIMIZER_KERNELS = [f"_foreach_{name}_" for name in ("add", "addcdiv", "addcmul", "div", "lerp", "mul")]
_listeners: list[Callable[[Sequence[Launch], float], None]] = []


class Trace(NamedTuple):
    """`syncs` are the host's waits for a value on the device."""

    seconds: float
    launches: int
    syncs: int


def device_seconds(launches: Iterable[Launch]) -> float:
    """Each launch is bound by its bytes or by its FLOPs."""
    return sum(
        KERNEL_FLOOR + max(each.bytes_moved / BYTES, each.flops / (HALF_FLOPS if each.is_half else FLOAT_FLOPS))
        for each in launches
    )


@contextmanager
def traced() -> Iterator[Tally]:
    """New tensors in the block hold no values, so it computes nothing, and any wait for the device is an error."""

    def note(kernel: Any, arguments: Any) -> None:
        tally.launches.append(Launch(kernel.fn.__name__, bytes_of(arguments)))

    with FakeTensorMode(allow_non_fake_inputs=True), Tally() as tally, _triton_launches_go_to(note):
        yield tally


def hollow(*shape: int) -> Tensor:
    """A tensor for `trace` that holds no values. Nor does anything computed from it."""
    with _HOLLOW:
        return torch.empty(shape)


def trace(step: Callable[[], object]) -> Trace:
    """The second call of a step whose large inputs are `hollow`. Its lengths hold values, so it may read them."""

    def note(kernel: Any, arguments: Any) -> None:
        tally.launches.append(Launch(kernel.fn.__name__, bytes_of(arguments)))

    with _every_cell_is_nonzero():
        warm_up(step)
        with (
            Tally() as tally,
            _Syncs() as syncs,
            _triton_launches_go_to(note),
            _library_launches_go_to(lambda launches, _: tally.launches.extend(launches)),
            syncs.counting("tolist"),
            syncs.counting("nonzero"),
        ):
            step()
    return Trace(device_seconds(tally.launches), len(tally.launches), syncs.count)


def library_launches(launches: Sequence[Launch], host_seconds_each: float = LIBRARY_LAUNCHER) -> None:
    """Charge the step that is being modelled for kernels that cannot run here."""
    for listener in _listeners:
        listener(launches, host_seconds_each)


def warm_up(step: Callable[[], object]) -> None:
    """Run a small step with values, since a module's first call compares it with stock's."""
    with _triton_launches_go_to(lambda *_: None):
        step()


def host_seconds(steps: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The least CPU time of each step. Its tensors must be so small that only Python and the dispatcher are left."""
    charges: list[float] = []
    least = dict.fromkeys(steps, float("inf"))
    with _every_cell_is_nonzero():
        for step in steps.values():
            warm_up(step)
    with (
        _triton_launches_go_to(lambda *_: charges.append(TRITON_LAUNCHER)),
        _library_launches_go_to(lambda launches, each: charges.append(each * len(launches))),
        _convolutions_that_only_allocate(),
        _updates_that_do_nothing(),
        _every_cell_is_nonzero(),
        _one_thread(),
    ):
        for _ in range(rounds):
            for name, step in steps.items():
                charges.clear()
                started = time.process_time()
                step()
                least[name] = min(least[name], time.process_time() - started + sum(charges))
    return least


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
def _triton_launches_go_to(note: Callable[[Any, Any], object]) -> Iterator[None]:
    """Every op that may choose takes its Triton kernels unchecked, and none of them runs."""
    with (
        mock.patch.object(
            KernelSet, "kernels", lambda op, backend, *_: op.reference if backend == "torch" else op._load("triton")
        ),
        mock.patch.object(KernelInterface, "__getitem__", lambda kernel, _: lambda *args, **_: note(kernel, args)),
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
def _library_launches_go_to(listener: Callable[[Sequence[Launch], float], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def _updates_that_do_nothing() -> Iterator[None]:
    """A CPU runs an optimizer's kernels one tensor at a time, which too would count against stock's host."""
    with ExitStack() as patches:
        for name in (*_OPTIMIZER_KERNELS, "_foreach_sqrt", "_fused_adamw_"):
            patches.enter_context(mock.patch.object(torch, name, lambda tensors, *_, **__: tensors))
        yield


@contextmanager
def _one_thread() -> Iterator[None]:
    """Idle threads spin, which would count as CPU time."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _every_cell_is_nonzero() -> Any:
    """No kernel has run, so what a mask holds means nothing."""
    return mock.patch.object(Tensor, "nonzero", lambda mask: torch.arange(len(mask))[:, None])


class _Syncs(TorchDispatchMode):
    count = 0

    def counting(self, name: str) -> Any:
        """For a method of tensors that the dispatcher does not see."""
        method = getattr(Tensor, name)

        def counted(tensor: Tensor) -> Any:
            self.count += 1
            return method(tensor)

        return mock.patch.object(Tensor, name, counted)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func is torch.ops.aten._local_scalar_dense.default
        return func(*args, **(kwargs or {}))
