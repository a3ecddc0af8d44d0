"""A whole training step of Parakeet TDT 0.6B in bfloat16 on a modelled H100, part by part, stock's against ours."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from nemo.collections.asr import modules
from nemo.collections.asr.losses.rnnt import RNNTLoss
from nemo.collections.asr.parts.numba.rnnt_loss.rnnt_pytorch import certify_inputs
from torch import Tensor

from nemo_ext.attributes import overridden
from nemo_ext.cli.bench.encoder import model as encoder_model
from nemo_ext.cli.bench.encoder.measure import GPU_SECONDS, frames_of, stock_encoder
from nemo_ext.cli.bench.kernels.contenders import ASR_RECIPE, MASK_RECIPE
from nemo_ext.cli.bench.transducer.work import DURATIONS, FRAMES_A_SECOND, SIGMA, TOKENS_A_SECOND
from nemo_ext.cli.measuring import gpu_model, report
from nemo_ext.cli.measuring.gpu_model import Trace
from nemo_ext.cli.measuring.tally import Launch
from nemo_ext.ops.transducer import function
from nemo_ext.ops.transducer.function import cells_that_matter
from nemo_ext.replacements import BY_FEATURE
from nemo_ext.switch.optimizer import fused_updates

_MODEL, _BATCH, _SUB_BATCH, _LSTM_LAYERS = "0.6b", "16 ragged", 4, 2

Step = Callable[[], object]


class _Sizes(NamedTuple):
    """`new` makes a float32 tensor of a shape."""

    seconds: Sequence[float]
    sample_rate: int
    n_fft: int
    mels: int
    encoder_width: int
    width: int
    vocabulary: int
    new: Callable[..., Tensor]

    def lengths(self, rate: float) -> Tensor:
        return torch.tensor([max(round(each * rate), 1) for each in self.seconds])

    def joint_values(self) -> int:
        cells = int((self.lengths(FRAMES_A_SECOND) * (self.lengths(TOKENS_A_SECOND) + 1)).sum())
        return cells * (self.vocabulary + 1 + len(DURATIONS) + 2 * self.width)


_REAL = _Sizes(GPU_SECONDS[_BATCH], 16_000, 512, 128, 1024, 640, 8192, gpu_model.hollow)
# As ragged, and so small that only the host's work is left.
_TINY = _Sizes([0.03 + each / 100 for each in _REAL.seconds], 400, 64, 8, 8, 8, 10, torch.zeros)


@dataclass(frozen=True)
class Part:
    name: str
    stock: Trace
    ours: Trace
    stock_host_seconds: float
    our_host_seconds: float


def model_step(layers: int, rounds: int) -> list[Part]:
    """Each part, and last their sum."""
    encoder = next(each for each in encoder_model.model_every_batch(_MODEL, layers, rounds) if each.batch == _BATCH)
    stock, ours = (
        Trace(each.seconds, round(each.launches), round(each.syncs)) for each in (encoder.stock, encoder.ours)
    )
    parts = [
        _model("front end", _front_end, rounds),
        _model("SpecAugment", _spec_augment, rounds),
        Part("encoder", stock, ours, encoder.stock_host_seconds, encoder.our_host_seconds),
        _model("prediction network", _prediction_network, rounds),
        _model("joint and loss", _joint, rounds),
        _without_syncs(_model("AdamW", functools.partial(_optimizer, layers=layers), rounds)),
    ]
    stock, ours = (
        Trace(*map(sum, zip(*side, strict=True))) for side in zip(*((p.stock, p.ours) for p in parts), strict=True)
    )
    host = sum(part.stock_host_seconds for part in parts), sum(part.our_host_seconds for part in parts)
    return [*parts, Part("whole step", stock, ours, *host)]


def describe(parts: Sequence[Part]) -> str:
    def cells(part: Part) -> tuple[str, ...]:
        stock, ours, host = part.stock, part.ours, (part.stock_host_seconds, part.our_host_seconds)
        return (
            *(
                part.name,
                f"{stock.seconds * 1e3:.1f} → {ours.seconds * 1e3:.1f}",
                f"{stock.seconds / ours.seconds:.2f}×",
            ),
            f"{host[0] * 1e3:.1f} → {host[1] * 1e3:.1f} ({host[1] / host[0]:.2f})",
            *(f"{stock.launches} → {ours.launches}", f"{stock.syncs} → {ours.syncs}"),
        )

    caption = (
        f"Modelled, not measured: an H100 in bfloat16, Parakeet TDT 0.6B, {_BATCH} rows. Stock → ours (of stock's)."
    )
    header = ("Part", "Device ms", "Speed-up", "Host ms", "Launches", "Syncs")
    return f"{caption}\n\n{report.table(header, map(cells, parts))}"


def _model(name: str, build: Callable[[_Sizes, bool], Step], rounds: int) -> Part:
    stock, ours = (gpu_model.trace(build(_REAL, is_ours)) for is_ours in (False, True))
    host = gpu_model.host_seconds({"stock": build(_TINY, False), "ours": build(_TINY, True)}, rounds)
    return Part(name, stock, ours, host["stock"], host["ours"])


def _module(feature: str, stock: Any, is_ours: bool) -> Any:
    return BY_FEATURE[feature].our_class().replacing(stock, {"backend": "triton"}) if is_ours else stock


def _front_end(sizes: _Sizes, is_ours: bool) -> Step:
    options = {"sample_rate": sizes.sample_rate, "n_fft": sizes.n_fft, "features": sizes.mels}
    stock = modules.AudioToMelSpectrogramPreprocessor(**ASR_RECIPE | options)
    module, samples = _module("front_end", stock, is_ours), sizes.lengths(sizes.sample_rate)
    audio = sizes.new(len(samples), int(samples.max()))
    return lambda: module(input_signal=audio, length=samples)


def _spec_augment(sizes: _Sizes, is_ours: bool) -> Step:
    stock = modules.SpectrogramAugmentation(**MASK_RECIPE | {"freq_width": sizes.mels // 5})
    module, frames = _module("spec_augment", stock, is_ours), torch.tensor(frames_of(sizes.seconds))
    features = sizes.new(len(frames), sizes.mels, int(frames.max()))
    return lambda: module(input_spec=features, length=frames)


def _decoder(sizes: _Sizes) -> Any:
    prednet = {"pred_hidden": sizes.width, "pred_rnn_layers": _LSTM_LAYERS, "dropout": 0.2}
    return modules.RNNTDecoder(prednet, sizes.vocabulary)


def _prediction_network(sizes: _Sizes, is_ours: bool) -> Step:
    """The same on both sides. cuDNN's LSTM is taken as two kernels for each layer and position, in each pass."""
    decoder, tokens = _decoder(sizes), sizes.lengths(TOKENS_A_SECOND)
    lstm, targets = decoder.prediction["dec_rnn"].lstm, torch.zeros(len(tokens), int(tokens.max()), dtype=torch.int64)
    weights, positions = 4 * sizes.width**2, int(_REAL.lengths(TOKENS_A_SECOND).max()) + 1
    position = [Launch("lstm product", 2 * weights, 2 * len(tokens) * weights, True), Launch("lstm cell", 0)]

    def cudnn(x: Tensor, state: Any) -> tuple[Tensor, Any]:
        gpu_model.library_launches(position * (2 * _LSTM_LAYERS * positions))
        return x, (x[:_LSTM_LAYERS],) * 2

    lstm.forward = cudnn

    def step() -> None:
        decoded = decoder(targets=targets, target_length=tokens)[0]
        torch.autograd.grad(decoded, decoder.prediction["embed"].weight, decoded)

    return step


def _stock_joint(sizes: _Sizes) -> Any:
    widths = {"encoder_hidden": sizes.encoder_width, "pred_hidden": sizes.width, "joint_hidden": sizes.width}
    options = {"log_softmax": False, "fuse_loss_wer": True, "fused_batch_size": _SUB_BATCH}  # as on CUDA
    joint = modules.RNNTJoint(
        widths | {"activation": "relu", "dropout": 0.2}, sizes.vocabulary, len(DURATIONS), **options
    )
    joint.set_loss(RNNTLoss(sizes.vocabulary, loss_name="tdt", loss_kwargs={"durations": DURATIONS, "sigma": SIGMA}))
    joint.set_wer(torch.nn.Identity())
    joint.load_state_dict({name: sizes.new(*each.shape) for name, each in joint.named_parameters()}, assign=True)
    return joint


def _joint(sizes: _Sizes, is_ours: bool) -> Step:
    """Ours skips no cell, which is its worst case, and has as many tiles at any size as at the real one."""
    joint = _module("joint", _stock_joint(sizes), is_ours)
    frames, tokens = sizes.lengths(FRAMES_A_SECOND), sizes.lengths(TOKENS_A_SECOND)
    encoded = sizes.new(len(frames), sizes.encoder_width, int(frames.max())).requires_grad_()
    decoded = sizes.new(len(frames), sizes.width, int(tokens.max()) + 1).bfloat16().requires_grad_()
    batch = {"encoder_outputs": encoded, "decoder_outputs": decoded, "encoder_lengths": frames}
    batch |= {
        "transcripts": torch.zeros(len(tokens), int(tokens.max()), dtype=torch.int64),
        "transcript_lengths": tokens,
    }
    leaves = [encoded, decoded, *joint.parameters()]
    tile = function.TILE_VALUES["other"] * sizes.joint_values() // _REAL.joint_values()
    if not is_ours:
        joint.loss._loss.loss = _StocksKernels.apply

    def with_any_visits(gradients: Tensor, visits: Tensor, *others: Any) -> Tensor:
        return cells_that_matter(gradients, visits.zero_(), *others)  # No kernel has written them.

    def step() -> None:
        with (
            mock.patch.dict(function.TILE_VALUES, cpu=tile),
            overridden(function, "cells_that_matter", with_any_visits),
        ):
            with gpu_model.cuda_autocast():
                loss = joint(**batch)[0]
            torch.autograd.grad(loss, leaves)

    return step


class _StocksKernels(torch.autograd.Function):
    """The work of stock's TDT loss on CUDA. Its six numba launches are charged as Triton's, which are cheaper."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, timings: Tensor, *transcripts_and_settings: Any) -> Tensor:
        certify_inputs(scores, *transcripts_and_settings[:3])
        gradients = [torch.zeros_like(each).mul_(0.0) for each in (scores, timings)]
        scores.new_zeros(3, *scores.shape[:3])  # its workspace
        durations = torch.zeros(len(DURATIONS), dtype=torch.int64)
        for slot, duration in enumerate(DURATIONS):
            durations[slot] = duration
        passes = {"max": 1, "sum": 1, "alphas": 0, "betas": 0, "gradients": 2, "costs": 0}  # over the scores
        launches = [Launch(name, count * scores.nbytes) for name, count in passes.items()]
        gpu_model.library_launches(launches, gpu_model.TRITON_LAUNCHER)
        durations[0].item()  # It ends with a wait for its stream.
        ctx.save_for_backward(*gradients)
        return scores.new_zeros(len(scores))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        scaled = [each.mul_(upstream.view(-1, 1, 1, 1)) for each in ctx.saved_tensors]
        return *scaled, *[None] * (len(ctx.needs_input_grad) - 2)


def _optimizer(sizes: _Sizes, is_ours: bool, layers: int) -> Step:
    """On CUDA, stock's is torch's `foreach`."""
    encoder = stock_encoder(_MODEL, 1, torch.device("cpu"))
    parts = encoder.pre_encode, *[encoder.layers[0]] * layers, _decoder(_REAL), _stock_joint(_REAL)
    shapes = [weight.shape if sizes is _REAL else (1,) for part in parts for weight in part.parameters()]
    weights = [sizes.new(*shape).requires_grad_() for shape in shapes]
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    if not is_ours:
        return torch.optim.AdamW(weights, foreach=True).step
    if sizes is _REAL:  # The switch fuses only tensors that hold values.
        return torch.optim.AdamW(weights, fused=True).step
    optimizer = torch.optim.AdamW(weights)
    optimizer.fused_updates = context = fused_updates(optimizer)  # type: ignore[attr-defined]
    context.__enter__()
    return optimizer.step


def _without_syncs(part: Part) -> Part:
    """What an optimizer reads are its counts of steps, which are on the host."""
    return replace(part, stock=part.stock._replace(syncs=0), ours=part.ours._replace(syncs=0))
