"""Which joints and losses the fused joint serves, and a comparison with stock's step.

Stock's kernel for the loss may not run on the device, so a plain sum over alignments takes its place in that step.
"""

import functools
import itertools
from typing import Any

import torch
from nemo.collections.asr.losses.rnnt import RNNTLoss
from nemo.collections.asr.losses.rnnt_pytorch import RNNTLossPytorch, TDTLossPytorch
from nemo.collections.asr.parts.numba.rnnt_loss import RNNTLossNumba, TDTLossNumba
from torch import Tensor, nn

from nemo_ext.ops.backend import noise
from nemo_ext.ops.transducer import KERNEL_SET
from nemo_ext.ops.transducer.settings import Floors, LossSettings
from nemo_ext.switch.checks.rounding import copy_for_comparing, expect_same, gradients, has_coarse_products
from nemo_ext.switch.guard import shallow_copy, stock_twin
from nemo_ext.switch.watch import PEFT_STATE, Watch, full_name

_KNOWN_LOSSES = (RNNTLossNumba, TDTLossNumba, RNNTLossPytorch, TDTLossPytorch)
_TOKENS = (2, 1)
_LIVE = (
    *("p", "masking_prob", "temperature", "hypotheses", "_fuse_loss_wer", "_fused_batch_size", "_wer"),
    *("reduction", "fastemit_lambda", "clamp", "sigma", "omega", "_fp16_compat_checked", "_loss", "adapter_layer"),
)


def watch(joint: Any, loss: Any) -> Watch:
    """We call the two projections on packed frames. The switch does so only if they are of known classes."""
    losses = {"the loss": loss, "the loss's kernel": getattr(loss, "_loss", None)}
    roots = {"": joint} | {name: each for name, each in losses.items() if isinstance(each, nn.Module)}
    return Watch(roots, (*_LIVE, *PEFT_STATE, *(() if joint.is_switched else ("enc", "pred"))), serves_peft=True)


def unsupported_reason(joint: Any, watch: Watch, loss: Any) -> str | None:
    if type(loss) is not RNNTLoss:
        return f"the loss is a {full_name(type(loss))}, not an RNNTLoss"
    if type(loss._loss) not in _KNOWN_LOSSES:
        return f"the loss is a {full_name(type(loss._loss))}, neither RNN-T nor TDT"
    first, *rest = (type(layer) for layer in joint.joint_net)
    if first not in (nn.ReLU, nn.Sigmoid, nn.Tanh) or rest not in ([nn.Linear], [nn.Dropout, nn.Linear]):
        return "the joint's layers are not an activation, dropout and a plain linear layer"
    return "the joint's last layer has no bias" if joint.joint_net[-1].bias is None else None


def kernel_failure(joint: Any, device: torch.device) -> str | None:
    return KERNEL_SET.failure(joint.backend, device) if joint.is_switched else None


def compare(joint: Any, loss: RNNTLoss, *, watch: Watch, device: torch.device, backend: str) -> None:
    """Compare losses and gradients, on copies in float32. The op's probe covers narrower dtypes."""
    settings = joint.loss_settings(loss, device)._replace(
        clamp=None, floors=Floors(), reported_scale=1.0, tolerance=0.0
    )
    stock = stock_twin(joint)
    stock._loss = stock._wer = None
    stock = copy_for_comparing(stock).eval()
    batch = _batch(stock, settings, device)
    actual = _results(stock, batch, joint.row_losses(stock, batch, settings, backend))
    loss = shallow_copy(loss)
    vars(loss).pop("reduce", None)  # Bucketing and exact evaluation count what passes through it.
    loss._loss, loss.reduction = _PlainLoss(settings), None
    stock.set_fuse_loss_wer(True, loss, nn.Identity())
    stock.set_fused_batch_size(len(_TOKENS))
    expected = _results(stock, batch, type(stock).forward(stock, **batch)[0])
    before_relu = ("enc", "pred", "decoder")
    expect_same(actual, expected, is_coarse=has_coarse_products(device), before_relu=before_relu)


def _batch(joint: Any, settings: LossSettings, device: torch.device) -> dict[str, Tensor]:
    step = min((duration for duration in settings.durations if duration), default=1)
    frames = [step * (tokens + 2) for tokens in _TOKENS]  # so that an alignment exists, whatever the durations
    tokens = list(range(joint.joint_net[-1].out_features - len(settings.durations)))
    tokens.remove(settings.blank)
    like = joint.joint_net[-1].weight
    encoded = noise(len(frames), joint.encoder_hidden, max(frames), device=device).to(like.dtype)
    decoded = noise(len(frames), joint.pred_hidden, max(_TOKENS) + 1, device=device).to(like.dtype)
    return {
        "encoder_outputs": encoded.requires_grad_(),
        "decoder_outputs": decoded.requires_grad_(),
        "encoder_lengths": torch.tensor(frames, device=device),
        "transcripts": torch.tensor([[tokens[-1], tokens[0]], [tokens[len(tokens) // 2], tokens[0]]], device=device),
        "transcript_lengths": torch.tensor(_TOKENS, device=device),
    }


def _results(joint: Any, batch: dict[str, Tensor], losses: Tensor) -> dict[str, Tensor]:
    leaves = {name: each for name, each in batch.items() if each.requires_grad} | dict(joint.named_parameters())
    results = {"the loss": losses} | gradients(losses[0] + 2 * losses[1], leaves)
    return {name: result.detach().cpu().double() for name, result in results.items()}


class _PlainLoss(nn.Module):
    """The transducer loss as a sum over alignments in float64. It shares no code with our op."""

    reduction = None

    def __init__(self, settings: LossSettings) -> None:
        super().__init__()
        self.settings = settings

    def forward(self, acts: Tensor, labels: Tensor, act_lens: Tensor, label_lens: Tensor) -> Tensor:
        rows = zip(acts.cpu().double(), act_lens.tolist(), labels.tolist(), label_lens.tolist(), strict=True)
        return torch.stack([_plain_loss(row[:frames], text[:size], self.settings) for row, frames, text, size in rows])


def _plain_loss(logits: Tensor, labels: list[int], settings: LossSettings) -> Tensor:
    frames, classes = len(logits), logits.shape[-1] - len(settings.durations)
    token_scores = logits[..., :classes].log_softmax(-1)[..., [*labels, settings.blank]] - settings.sigma
    duration_scores = logits[..., classes:].log_softmax(-1)
    arriving = {(0, 0): [logits.new_zeros(())]}
    for frame, position in itertools.product(range(frames), range(len(labels) + 1)):
        if (frame, position) not in arriving:
            continue
        so_far = functools.reduce(torch.logaddexp, arriving[frame, position])
        blank, label = token_scores[frame, position, -1], token_scores[frame, position, position]
        label = label + settings.fastemit * (label - label.detach())
        timings = [(step, step, duration_scores[frame, position, slot]) for slot, step in enumerate(settings.durations)]
        for blank_step, label_step, timing in timings or [(1, 0, logits.new_zeros(()))]:
            if blank_step:
                arriving.setdefault((frame + blank_step, position), []).append(so_far + blank + timing)
            if position < len(labels) and frame + label_step < frames:
                arriving.setdefault((frame + label_step, position + 1), []).append(so_far + label + timing)
    return -functools.reduce(torch.logaddexp, arriving[frames, len(labels)])
