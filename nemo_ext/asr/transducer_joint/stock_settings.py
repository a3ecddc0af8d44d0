"""Reading stock's joint and loss: what they compute."""

import math
import random

import torch
from nemo.collections.asr.losses.rnnt import RNNTLoss
from nemo.collections.asr.losses.rnnt_pytorch import TDTLossPytorch
from nemo.collections.asr.modules import RNNTJoint
from nemo.collections.asr.parts.numba.rnnt_loss import TDTLossNumba
from torch import nn

from nemo_ext.ops.transducer.settings import RELU, SIGMOID, TANH, Clamp, Floors, HiddenLayer, LossSettings

_ACTIVATIONS = {nn.ReLU: RELU, nn.Sigmoid: SIGMOID, nn.Tanh: TANH}
# What each of stock's TDT losses writes for log 0. It is what an impossible alignment then costs.
_NUMBA_FLOOR, _PYTORCH_FLOOR = -10_000.0, -1000.0


def hidden_layer(joint: RNNTJoint) -> HiddenLayer:
    activation, *dropouts, _ = joint.joint_net
    return HiddenLayer(_ACTIVATIONS[type(activation)], sum(layer.p for layer in dropouts if layer.training))


def temperature(joint: RNNTJoint, device: torch.device) -> float:
    """Stock divides by it only where the joint itself applies log-softmax."""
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
    """Whether a sub-batch takes RNN-T's loss. Stock draws from Python's generator, even with `omega` at 0."""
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
