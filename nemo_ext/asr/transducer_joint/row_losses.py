"""A batch's losses from a joint's weights, with stock's random draws in stock's order."""

from typing import Any, NamedTuple

import torch
from nemo.collections.asr.modules import RNNTJoint
from torch import Tensor

from nemo_ext.asr.transducer_joint import stock_settings
from nemo_ext.ops.stock_draws import in_place_of, must_draw_as_stock
from nemo_ext.ops.transducer import transducer_losses
from nemo_ext.ops.transducer.grid import Grid
from nemo_ext.ops.transducer.settings import LossSettings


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
    """`[batch]`. `sub_batch_size` is the one that stock would use, and decides only the random draws."""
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
    if (temperature := stock_settings.temperature(joint, encoded.device)) != 1:
        weight, bias = weight / temperature, bias / temperature
    layer = stock_settings.hidden_layer(joint)
    follows_stock = getattr(joint, "is_switched", False) and must_draw_as_stock(encoded.device, backend)
    cells = _padded_cells(batch, grid, sub_batch_size) if follows_stock and 0 < layer.dropout < 1 else []
    with in_place_of([count * weight.shape[1] for count in cells]):
        inputs = encoded, predicted, weight, bias
        return transducer_losses(*inputs, grid, layer, settings, ignores_durations=ignores_durations, backend=backend)


def _padded_cells(batch: Batch, grid: Grid, sub_batch_size: int | None) -> list[int]:
    """Those that stock's joint takes at each call: the whole batch's, or a sub-batch's cut to its longest row."""
    rows = len(grid.frames)
    if not sub_batch_size:
        return [rows * batch.encoder_outputs.shape[2] * batch.decoder_outputs.shape[2]]
    parts = [slice(start, start + sub_batch_size) for start in range(0, rows, sub_batch_size)]
    return [len(grid.frames[part]) * max(grid.frames[part]) * max(grid.positions[part]) for part in parts]


def _draw_for_positions(positions: list[int], padded_size: int, sub_batch_size: int | None) -> Tensor:
    """Stock draws on the CPU, for padding too: that of the whole batch, or of each sub-batch cut to its longest row."""
    kept, size = [], sub_batch_size or len(positions)
    for start in range(0, len(positions), size):
        lengths = positions[start : start + size]
        draws = torch.rand(len(lengths), max(lengths) if sub_batch_size else padded_size)
        kept += [row[:length] for row, length in zip(draws, lengths, strict=True)]
    return torch.cat(kept)
