"""A batch's transducer losses, with the settings and the random draws of stock's joint and loss."""

import math
import random
from typing import Any, NamedTuple

import torch
from nemo.collections.asr.losses.rnnt import RNNTLoss
from nemo.collections.asr.losses.rnnt_pytorch import TDTLossPytorch
from nemo.collections.asr.modules import RNNTJoint
from nemo.collections.asr.parts.numba.rnnt_loss import TDTLossNumba
from torch import Tensor, nn

from nemo_ext.ops.stock_draws import in_place_of, must_draw_as_stock
from nemo_ext.ops.transducer import transducer_losses
from nemo_ext.ops.transducer.grid import Grid
from nemo_ext.ops.transducer.settings import RELU, SIGMOID, TANH, Clamp, Floors, HiddenLayer, LossSettings

_ACTIVATIONS = {nn.ReLU: RELU, nn.Sigmoid: SIGMOID, nn.Tanh: TANH}
# What each of stock's TDT losses writes for log 0. It is what an impossible alignment then costs.
_NUMBA_FLOOR, _PYTORCH_FLOOR = -10_000.0, -1000.0


def _hidden_layer(joint: RNNTJoint) -> HiddenLayer:
    activation, *dropouts, _ = joint.joint_net
    return HiddenLayer(_ACTIVATIONS[type(activation)], sum(layer.p for layer in dropouts if layer.training))


def _temperature(joint: RNNTJoint, device: torch.device) -> float:
    """Stock divides the logits by it only where the joint itself applies log-softmax."""
    return joint.temperature if _applies_log_softmax(joint, is_cuda=device.type == "cuda") else 1.0


def loss_settings(joint: RNNTJoint, loss: RNNTLoss, device: torch.device, tolerance: float) -> LossSettings:
    """Stock's RNN-T loss has one implementation for CUDA and one for a CPU; its TDT loss has only CUDA's."""
    inner, outputs = loss._loss, joint.joint_net[-1].out_features
    durations = tuple(int(duration) for duration in getattr(inner, "durations", ()))
    fastemit, limit = getattr(inner, "fastemit_lambda", 0.0), getattr(inner, "clamp", 0.0)
    is_cuda = device.type == "cuda" or isinstance(inner, TDTLossNumba)
    clamp = Clamp(limit, after_scaling=not is_cuda, through_log_softmax=_applies_log_softmax(joint, is_cuda=is_cuda))
    return LossSettings(
        # NeMo at times gives a TDT loss the last output as blank, which is a duration's, and then reads past the end.
        blank=inner.blank - len(durations) if inner.blank == outputs - 1 else inner.blank,
        durations=durations,
        sigma=getattr(inner, "sigma", 0.0),
        fastemit=fastemit,
        reported_scale=1 + fastemit if is_cuda or torch.is_grad_enabled() else 1.0,
        clamp=clamp if limit > 0 else None,
        floors=_floors(inner, durations),
        tolerance=tolerance,
    )


def draw_ignores_durations(loss: RNNTLoss) -> bool:
    """Whether a sub-batch takes the RNN-T loss in the place of TDT's. Stock draws even with `omega` at 0."""
    return isinstance(loss._loss, TDTLossNumba) and random.uniform(0, 1) < loss._loss.omega


def _applies_log_softmax(joint: RNNTJoint, *, is_cuda: bool) -> bool:
    return not is_cuda if joint.log_softmax is None else bool(joint.log_softmax)


def _floors(inner: nn.Module, durations: tuple[int, ...]) -> Floors:
    if isinstance(inner, TDTLossPytorch):
        return Floors(*[_PYTORCH_FLOOR] * 4)
    if not durations:
        return Floors()
    return Floors(
        first_frame=-math.inf if 0 in durations else _NUMBA_FLOOR,
        first_position=_NUMBA_FLOOR,
        inside=_NUMBA_FLOOR + math.log(2),  # once among blank's arcs and once among the label's
        end=-math.inf if 1 in durations else _NUMBA_FLOOR,
    )


class Batch(NamedTuple):
    """The joint's arguments, under stock's names. The two outputs are `[batch, width, length]`."""

    encoder_outputs: Tensor
    decoder_outputs: Any  # a Tensor, or None when only WER is wanted
    encoder_lengths: Tensor
    transcripts: Tensor
    transcript_lengths: Tensor


def row_losses(
    joint: RNNTJoint,
    batch: Batch,
    settings: LossSettings,
    backend: str,
    *,
    sub_batch_size: int | None = None,
    ignores_durations: list[bool] | None = None,
) -> Tensor:
    """Each row's loss. `sub_batch_size` is the one that stock would use, and affects only the random draws."""
    output_layer = joint.joint_net[-1]
    classes = output_layer.out_features - len(settings.durations)
    lengths = batch.encoder_lengths.to(batch.encoder_outputs.device)
    grid = Grid.read(lengths, batch.transcripts, batch.transcript_lengths, classes=classes, blank=settings.blank)
    encoded = joint.project_encoder(grid.pack_frames(batch.encoder_outputs.transpose(1, 2)))
    predicted = joint.project_prednet(grid.pack_positions(batch.decoder_outputs.transpose(1, 2)))
    if joint.training and joint.masking_prob > 0:
        draws = _draw_for_positions(grid.positions, batch.decoder_outputs.shape[2], sub_batch_size)
        predicted = predicted * (draws > joint.masking_prob).to(predicted.device, non_blocking=True)[:, None]
    weight, bias = output_layer.weight, output_layer.bias
    if (temperature := _temperature(joint, encoded.device)) != 1:
        weight, bias = weight / temperature, bias / temperature
    layer = _hidden_layer(joint)
    follows_stock = getattr(joint, "is_switched", False) and must_draw_as_stock(encoded.device, backend)
    cells = _padded_cells(batch, grid, sub_batch_size) if follows_stock and 0 < layer.dropout < 1 else []
    with in_place_of([count * weight.shape[1] for count in cells]):
        inputs = encoded, predicted, weight, bias
        return transducer_losses(*inputs, grid, layer, settings, ignores_durations=ignores_durations, backend=backend)


def _padded_cells(batch: Batch, grid: Grid, sub_batch_size: int | None) -> list[int]:
    """The lattice cells in each of stock's calls: one padded batch, or sub-batches cut to their longest rows."""
    rows = len(grid.frames)
    if not sub_batch_size:
        return [rows * batch.encoder_outputs.shape[2] * batch.decoder_outputs.shape[2]]
    parts = [slice(start, start + sub_batch_size) for start in range(0, rows, sub_batch_size)]
    return [len(grid.frames[part]) * max(grid.frames[part]) * max(grid.positions[part]) for part in parts]


def _draw_for_positions(positions: list[int], padded_size: int, sub_batch_size: int | None) -> Tensor:
    """The draws for `masking_prob`. Stock makes them on the CPU, for the padded positions of each sub-batch too."""
    kept, size = [], sub_batch_size or len(positions)
    for start in range(0, len(positions), size):
        lengths = positions[start : start + size]
        draws = torch.rand(len(lengths), max(lengths) if sub_batch_size else padded_size)
        kept += [row[:length] for row, length in zip(draws, lengths, strict=True)]
    return torch.cat(kept)
