"""Comparing our loss and gradients with stock's logits under a plain sum over alignments.

Stock's own loss cannot be the oracle: it may not run on the device, and the sum here shares nothing with the op.
"""

import copy
import functools
import itertools

import torch
from nemo.collections.asr.modules import RNNTJoint
from torch import Tensor

from nemo_ext.asr.transducer_joint.row_losses import Batch, row_losses
from nemo_ext.ops.probe_tools import noise
from nemo_ext.ops.transducer.settings import Floors, LossSettings

_TOKENS = (2, 1)
_LAYERS = ("enc", "pred", "joint_net")


def compare(ours: RNNTJoint, stock: RNNTJoint, settings: LossSettings, backend: str) -> None:
    """Raise AssertionError on a difference. It works on copies in float32; the op's probe covers narrower dtypes."""
    device, settings = ours.enc.weight.device, settings._replace(clamp=None, floors=Floors(), reported_scale=1.0)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        ours, stock = _trainable_copy(ours), _trainable_copy(stock)
        batch = _batch(ours, settings, device)
        logits = stock.joint(batch.encoder_outputs.transpose(1, 2), batch.decoder_outputs.transpose(1, 2))
        expected = _results(stock, batch, _plain_losses(logits, batch, settings))
        actual = _results(ours, batch, row_losses(ours, batch, settings, backend))
    # The floor serves gradients that are all but zero, and the tolerance leaves room for TF32 products.
    for name, theirs in expected.items():
        if not (error := (actual[name] - theirs).norm() / (theirs.norm() + 1e-3)) <= 5e-3:
            raise AssertionError(f"the fused joint's {name} differs from stock's by {error:.2g} of its size")


def _trainable_copy(joint: RNNTJoint) -> RNNTJoint:
    twin = copy.copy(joint)
    twin._modules = {name: copy.deepcopy(getattr(joint, name)).float().eval().requires_grad_() for name in _LAYERS}
    twin.training = False
    return twin


def _batch(joint: RNNTJoint, settings: LossSettings, device: torch.device) -> Batch:
    step = min((duration for duration in settings.durations if duration), default=1)
    frames = [step * (tokens + 2) for tokens in _TOKENS]  # so that an alignment exists, whatever the durations
    encoded = noise(len(frames), joint.encoder_hidden, max(frames), device=device).requires_grad_()
    decoded = noise(len(frames), joint.pred_hidden, max(_TOKENS) + 1, device=device).requires_grad_()
    tokens = list(range(joint.joint_net[-1].out_features - len(settings.durations)))
    tokens.remove(settings.blank)
    transcripts = [[tokens[-1], tokens[0]], [tokens[len(tokens) // 2], tokens[0]]]
    return Batch(encoded, decoded, *(torch.tensor(values, device=device) for values in (frames, transcripts, _TOKENS)))


def _results(joint: RNNTJoint, batch: Batch, losses: Tensor) -> dict[str, Tensor]:
    leaves = {"encoder input": batch.encoder_outputs, "decoder input": batch.decoder_outputs}
    leaves |= dict(joint.named_parameters())
    gradients = torch.autograd.grad(losses[0] + 2 * losses[1], list(leaves.values()))
    results = {"loss": losses} | {f"gradient for {name}": each for name, each in zip(leaves, gradients, strict=True)}
    return {name: result.detach().cpu().double() for name, result in results.items()}


def _plain_losses(logits: Tensor, batch: Batch, settings: LossSettings) -> Tensor:
    rows = zip(logits.cpu().double(), batch.encoder_lengths.tolist(), batch.transcripts.tolist(), _TOKENS, strict=True)
    return torch.stack([_plain_loss(row[:frames], text[:tokens], settings) for row, frames, text, tokens in rows])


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
