"""A Conformer on packed frames: the rows of a batch end to end as `[frames, width]`, with no padding.

`layout` says where each frame is. `subsampling` and `layer` are the two kinds of block that `function` runs under
autograd; `products` and `convolution` are parts of a layer. Between the matrix products run the kernels that
`reference` defines and `cpu` and `cuda` speed up. This file chooses those kernels, and probes them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_ext.ops.backend import KernelSet
from nemo_ext.ops.packed.function import without_autocast
from nemo_ext.ops.packed.layout import Layout, Strides, Window
from nemo_ext.ops.packed.operands import (
    Affine,
    AttentionSums,
    BatchNormGradient,
    Dropout,
    Epilogue,
    Norm,
    PartialSums,
    Precision,
    Relative,
    RunningStatistics,
)
from nemo_ext.ops.packed.reference import REFERENCE, Kernels

_TOLERANCE = 0.02  # The probe's, as a share of a result's norm. Torch may run float32 products in TF32 or bfloat16.
_FRAMES = (67, 0, 1, 5)  # of the probe's rows

Results = Iterator[tuple[str, Tensor | None]]


class Variant(NamedTuple):
    """What selects the kernels' code. The default sizes fill a SIMD vector, and leave a partial one."""

    precision: Precision = Precision()
    width: int = 38
    hidden: int = 41
    heads: int = 2
    taps: int = 5
    left: int = 3
    mels: int = 11
    channels: int = 19
    padding: int = 1
    has_bias: bool = True
    is_relative: bool = True
    has_dropout: bool = True
    has_batch_statistics: bool = True
    needs_backward: bool = True


def choose_kernels(backend: str, device: torch.device, variant: Variant) -> Kernels:
    dtype = variant.precision.products
    is_triton = backend == "triton" or device.type != "cpu"
    is_supported = dtype != torch.float64 if is_triton else dtype == torch.float32
    if device.type == "cpu":
        # Nothing is compiled for a model's sizes there, so one probe serves every model.
        variant = Variant(needs_backward=variant.needs_backward)
    return KERNEL_SET.kernels(backend, device, variant, "" if is_supported else str(dtype))


def probe(kernels: Kernels, device: torch.device, variant: Variant) -> None:
    """Compare every kernel with its definition, which runs on the CPU.

    On a GPU, `variant` has the model's own sizes and dtypes, so this compiles what training will launch.
    """
    cpu = torch.device("cpu")
    with torch.inference_mode(False), torch.no_grad(), without_autocast(device), without_autocast(cpu):
        # The definition's half-precision convolutions are slow on a CPU, and the inputs lose nothing in float32.
        expected = run_every_kernel(REFERENCE, cpu, variant._replace(precision=Precision()))
        for (name, actual), (_, wanted) in zip(run_every_kernel(kernels, device, variant), expected, strict=True):
            if actual is not None and wanted is not None:
                error = (actual.float().cpu().flatten() - wanted.flatten()).norm()
                if not error <= _TOLERANCE * wanted.norm() + 1e-3:
                    raise AssertionError(f"{name} is off by {error / wanted.norm():.2g} of its norm")


def run_every_kernel(kernels: Kernels, device: torch.device, variant: Variant) -> Results:
    """Each result by name, on inputs that are the same in every run and exact in every dtype."""
    return _ProbeRun(kernels, device, variant).results()


class _ProbeRun:
    def __init__(self, kernels: Kernels, device: torch.device, variant: Variant) -> None:
        self.kernels, self.device, self.variant, self.precision = kernels, device, variant, variant.precision
        self.generator = torch.Generator().manual_seed(0)
        lengths, strides = np.array(_FRAMES), Strides(0)
        self.layout = Layout.plan(lengths, (len(lengths), max(_FRAMES) + 2), strides, Window(40, 9, 2), device)
        self.frames = self.layout.frames
        seeds = torch.tensor([2**61 + 12345], device=device)
        self.dropout = Dropout.at_rate(0.25, seeds, 0) if variant.has_dropout else Dropout()

    def results(self) -> Results:
        for part in (self._residual_norm, self._swish, self._attention, self._convolution, self._subsampling):
            yield from ((f"{part.__name__[1:]}'s {name}", result) for name, result in part())

    def _noise(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Quarters make the first convolution's sums exact, so that rounding cannot flip a ReLU."""
        values = torch.randint(-4, 5, shape, generator=self.generator, device="cpu") / 4
        return values.to(self.device, dtype or self.precision.stream)

    def _bias(self, size: int) -> Tensor | None:
        return self._noise(size) if self.variant.has_bias else None

    def _norm(self) -> Norm:
        return Norm(self._noise(self.variant.width), self._noise(self.variant.width), 1e-5)

    def _sums(self, **weights: Tensor | None) -> PartialSums:
        given = {name: weight for name, weight in weights.items() if weight is not None}
        return PartialSums(given or {"unused": self._noise(1)[:0]}, self.kernels.sum_parts(self.frames))

    def _residual_norm(self) -> Results:
        """A layer's first norm, one in its middle, and its last."""
        (stream, products, _), shape = self.precision, (self.frames, self.variant.width)
        with_branch = Epilogue(self._bias(shape[1]), self.dropout, 0.5, products)
        for epilogue, dtype, is_last in (
            (None, products, False),
            (with_branch, products, False),
            (with_branch, stream, True),
        ):
            branch, norm = epilogue and self._noise(*shape, dtype=products), self._norm()
            x, normed = self.kernels.residual_norm(self._noise(*shape), branch, epilogue, norm, dtype)
            yield from {"sum": x, "result": normed}.items()
            if self.variant.needs_backward:
                sums = self._sums(weight=norm.weight, bias=norm.bias, branch_bias=epilogue and epilogue.bias)
                grads = self._noise(*shape, dtype=dtype), None if is_last else self._noise(*shape)
                own = Affine(sums["weight"], sums["bias"]), sums.get("branch_bias")
                yield from _gradients(
                    self.kernels.residual_norm_backward(*grads, x, epilogue, norm, *own, not is_last), sums
                )

    def _swish(self) -> Results:
        x, grad = (self._noise(self.frames, self.variant.hidden, dtype=self.precision.products) for _ in range(2))
        yield "result", self.kernels.swish(4 * x, self.dropout)
        if self.variant.needs_backward:
            yield "dropout alone", self.kernels.drop(x, self.dropout)
            sums = self._sums(bias=self._bias(x.shape[1]))
            yield from _gradients(self.kernels.swish_backward(grad, 4 * x, self.dropout, sums.get("bias")), sums)

    def _attention(self) -> Results:
        width, heads, dtype = self.variant.width, self.variant.heads, self.precision.attention
        qkv, grad = self._noise(self.frames, 3 * width, dtype=dtype), self._noise(self.frames, width, dtype=dtype)
        u, v = (
            self._noise(heads, width // heads, dtype=each) if self.variant.is_relative else None
            for each in (None, dtype)
        )
        relative = (
            None if u is None or v is None else Relative(self._noise(self.layout.offsets, width, dtype=dtype), u, v)
        )
        operands = (relative, self.layout, heads, self.dropout)
        context, kept = self.kernels.attention(qkv, *operands, self.variant.needs_backward)
        yield "result", context
        if self.variant.needs_backward:
            sums = self._sums(bias=self._bias(3 * width), u=u, v=v)
            own = AttentionSums(*map(sums.get, ("bias", "u", "v")))
            yield from _gradients(self.kernels.attention_backward(grad, qkv, kept, *operands, own), sums)

    def _convolution(self) -> Results:
        width, dtype, norm = self.variant.width, self.precision.products, self._norm()
        x, grad = self._noise(self.frames, 2 * width, dtype=dtype), self._noise(self.frames, width, dtype=dtype)
        conv = Affine(self._noise(width, 1, self.variant.taps), self._bias(width))
        operands = (x, conv, self.variant.left, self.layout)
        conv_out, parts = self.kernels.gated_depthwise(
            *operands, norm.eps if self.variant.has_batch_statistics else None
        )
        if parts is None:
            statistics = self._noise(2 * width + 1, dtype=torch.float32)
        else:
            running = RunningStatistics(self._noise(width), self._noise(width), self._noise(1, dtype=torch.int64), 0.5)
            own = self.kernels.merge_moments(parts, norm.eps, None)  # as one rank of several does
            statistics = self.kernels.merge_moments(own[None], norm.eps, running)
            yield from {"mean": running.mean, "variance": running.variance, "batches": running.batches.float()}.items()
        yield "result", self.kernels.norm_swish(conv_out, self.frames, statistics, norm)
        if not self.variant.needs_backward:
            return
        sums = self._sums(gain=norm.weight, shift=norm.bias)
        grad, hidden, totals = self.kernels.norm_swish_backward(
            grad, conv_out, statistics, norm, Affine(*sums.values())
        )
        yield from _gradients((hidden,), sums)
        batch_norm = BatchNormGradient(conv_out, statistics, norm.weight, None if parts is None else totals)
        for norm_gradient in (batch_norm, None) if parts is None else (batch_norm,):  # None after a layer norm
            sums = self._sums(**conv._asdict(), x_bias=self._bias(2 * width))
            conv_sums = Affine(sums["weight"], sums.get("bias")), sums.get("x_bias")
            yield from _gradients(
                (self.kernels.gated_depthwise_backward(grad.clone(), *operands, norm_gradient, *conv_sums),), sums
            )

    def _subsampling(self) -> Results:
        channels, padding, dtype = self.variant.channels, self.variant.padding, self.precision.products
        (piece,) = Layout.plan(np.array([13, 2]), (2, 13), Strides(3, padding), Window(), self.device).pieces
        x = self._noise(len(piece.sources), self.variant.mels, dtype=dtype)
        first, second = (Affine(self._noise(channels, 1, 3, 3), self._noise(channels)) for _ in range(2))
        stem = (x, first, second, piece.gaps[1], padding)
        y = self.kernels.stem(*stem)
        later = (self._noise(*y.shape, dtype=dtype), second, piece.gaps[2], padding)
        z = self.kernels.relu_conv(*later)
        yield from {"stem": y, "later stage": z}.items()
        if self.variant.needs_backward:
            grad_first, grad_second = self.kernels.stem_backward(self._noise(*y.shape, dtype=dtype), *stem)
            grad_y, grad_later = self.kernels.relu_conv_backward(self._noise(*z.shape, dtype=dtype), *later)
            yield from _gradients((*grad_first, *grad_second, grad_y, *grad_later), None)


def _gradients(results: tuple[Tensor | None, ...], sums: PartialSums | None) -> Results:
    yield from ((f"backward result {index}", result) for index, result in enumerate(results))
    if sums is not None:
        yield from ((f"gradient of {name}", total) for name, total in sums.totals().items())


def load(backend: str) -> Kernels:
    if backend == "numba":
        from nemo_ext.ops.packed.cpu import NumbaKernels

        return NumbaKernels()
    from nemo_ext.ops.packed.cuda import TritonKernels

    return TritonKernels()


KERNEL_SET: KernelSet[Kernels, Variant] = KernelSet(
    "packed_encoder", reference=REFERENCE, load=load, probe=probe, typical_variants=[Variant()]
)
