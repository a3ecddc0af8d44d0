"""A whole training step of Parakeet TDT 0.6B in bfloat16 on a modelled H100, part by part, stock's against ours."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from nemo.collections.asr import modules
from nemo.collections.asr.parts.numba.rnnt_loss.rnnt_pytorch import certify_inputs
from torch import Tensor

from nemo_ext.attributes import overridden
from nemo_ext.cli.bench.encoder import h100
from nemo_ext.cli.bench.encoder.models import GPU_SECONDS, frames_of, stock_encoder
from nemo_ext.cli.bench.kernels.contenders import ASR_RECIPE, MASK_RECIPE
from nemo_ext.cli.bench.transducer.work import DURATIONS, FRAMES_A_SECOND, TOKENS_A_SECOND, stock_joint
from nemo_ext.cli.measuring import gpu_model
from nemo_ext.cli.measuring.gpu_model import Costs
from nemo_ext.cli.measuring.report import Report
from nemo_ext.cli.measuring.tally import Launch
from nemo_ext.ops.transducer import function
from nemo_ext.ops.transducer.function import cells_that_matter
from nemo_ext.replacements import BY_FEATURE
from nemo_ext.switch.optimizer import fused_updates

_MODEL, _BATCH, _LSTM_LAYERS = "0.6b", "16 ragged", 2
_COLUMNS = {"Part": "{part}", **gpu_model.COLUMNS, "Syncs": "{stock[host_syncs]:.0f} → {ours[host_syncs]:.0f}"}

Step = Callable[[], object]


class _Sizes(NamedTuple):
    """A batch and a model's widths. `new` makes a float32 tensor of a shape, with or without values."""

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
        """How many values our joint's tiles hold in all."""
        cells = int((self.lengths(FRAMES_A_SECOND) * (self.lengths(TOKENS_A_SECOND) + 1)).sum())
        return cells * (self.vocabulary + 1 + len(DURATIONS) + 2 * self.width)


_REAL = _Sizes(GPU_SECONDS[_BATCH], 16_000, 512, 128, 1024, 640, 8192, gpu_model.fake_tensor)
# As ragged as the real batch, but so small that only the host's work is left.
_TINY = _Sizes([0.03 + each / 100 for each in _REAL.seconds], 400, 64, 8, 8, 8, 10, torch.zeros)


def measure(args: Namespace, report: Report) -> None:
    def model(build: Callable[[_Sizes, bool], Step]) -> list[Costs]:
        """Stock's costs and ours."""
        stock, ours = (gpu_model.trace(build(_REAL, is_ours)) for is_ours in (False, True))
        host = gpu_model.host_seconds({"stock": build(_TINY, False), "ours": build(_TINY, True)}, args.rounds)
        return [stock._replace(host_seconds=host["stock"]), ours._replace(host_seconds=host["ours"])]

    encoder = next(row for row in h100.every_batch(_MODEL, args.layers, args.rounds) if row["batch"] == _BATCH)
    parts = {
        "front end": model(_front_end),
        "SpecAugment": model(_spec_augment),
        "encoder": [Costs(**encoder[name])._replace(bytes_kept=0) for name in ("stock", "ours")],
        "prediction network": model(_prediction_network),
        "joint and loss": model(_joint),
        # An optimizer reads only its step counts, which are on the host.
        "AdamW": [costs._replace(host_syncs=0) for costs in model(partial(_optimizer, layers=args.layers))],
    }
    parts["whole step"] = [Costs(*map(sum, zip(*side, strict=True))) for side in zip(*parts.values(), strict=True)]
    report.say(f"Modelled, not measured: Parakeet TDT 0.6B, {args.layers} of 24 layers, {_BATCH} rows, on an H100.")
    report.table("parts", _COLUMNS, [{"part": name} | gpu_model.summarize(*costs) for name, costs in parts.items()])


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
    # On CUDA, stock's loss takes the logits unnormalized.
    joint = stock_joint(sizes.encoder_width, sizes.width, sizes.vocabulary, is_tdt=True, log_softmax=False)
    joint.load_state_dict({name: sizes.new(*each.shape) for name, each in joint.named_parameters()}, assign=True)
    return joint


def _joint(sizes: _Sizes, is_ours: bool) -> Step:
    """Ours skips no cell, which is its worst case. The tile is scaled so that every size has as many tiles."""
    joint = _module("joint", _stock_joint(sizes), is_ours)
    frames, tokens = sizes.lengths(FRAMES_A_SECOND), sizes.lengths(TOKENS_A_SECOND)
    encoded = sizes.new(len(frames), sizes.encoder_width, int(frames.max())).requires_grad_()
    decoded = sizes.new(len(frames), sizes.width, int(tokens.max()) + 1).bfloat16().requires_grad_()
    transcripts = torch.zeros(len(tokens), int(tokens.max()), dtype=torch.int64)
    batch = {"encoder_outputs": encoded, "decoder_outputs": decoded, "encoder_lengths": frames}
    batch |= {"transcripts": transcripts, "transcript_lengths": tokens}
    leaves = [encoded, decoded, *joint.parameters()]
    tile = function.TILE_VALUES["other"] * sizes.joint_values() // _REAL.joint_values()
    if not is_ours:
        joint.loss._loss.loss = _StockTdtLoss.apply

    def with_zero_occupancy(gradients: Tensor, occupancy: Tensor, *others: Any) -> Tensor:
        return cells_that_matter(gradients, occupancy.zero_(), *others)  # No kernel has written it.

    def step() -> None:
        with (
            mock.patch.dict(function.TILE_VALUES, cpu=tile),
            overridden(function, "cells_that_matter", with_zero_occupancy),
        ):
            with gpu_model.cuda_autocast():
                loss = joint(**batch)[0]
            torch.autograd.grad(loss, leaves)

    return step


class _StockTdtLoss(torch.autograd.Function):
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
    """Stock's is torch's `foreach` AdamW, the default on CUDA. Ours is torch's fused one."""
    encoder = stock_encoder(_MODEL, 1, torch.device("cpu"))
    parts = encoder.pre_encode, *[encoder.layers[0]] * layers, _decoder(_REAL), _stock_joint(_REAL)
    shapes = [weight.shape if sizes is _REAL else (1,) for part in parts for weight in part.parameters()]
    weights = [sizes.new(*shape).requires_grad_() for shape in shapes]
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    if not is_ours:
        return torch.optim.AdamW(weights, foreach=True).step
    if sizes is _REAL:  # The switch would refuse fake tensors, so ask torch directly.
        return torch.optim.AdamW(weights, fused=True).step
    optimizer = torch.optim.AdamW(weights)
    # The host also pays for the switch's wrapper. The optimizer holds the context, which would end if collected.
    optimizer.fused_updates = context = fused_updates(optimizer)  # type: ignore[attr-defined]
    context.__enter__()
    return optimizer.step
