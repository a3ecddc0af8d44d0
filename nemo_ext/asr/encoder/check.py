"""Comparing a packed encoder with stock's, on copies, so that neither is touched."""

import copy
from typing import TypeVar

import torch
from nemo.collections.asr.modules import ConformerEncoder
from torch import Tensor, nn

from nemo_ext.ops.probe_tools import noise

Module = TypeVar("Module", bound=nn.Module)

_TOLERANCE = 0.02  # of a tensor's norm. A GPU may run float32 products in TF32 or bfloat16.
_LENGTHS = (21, 16, 3)  # in output frames, less a few input frames; the batch is padded further


def shallow_copy(module: Module) -> Module:
    """A module with the same children, tensors and hooks, in tables of its own."""
    new = copy.copy(module)
    vars(new).update({name: copy.copy(value) for name, value in vars(new).items() if isinstance(value, dict | set)})
    return new


def compare(ours: ConformerEncoder, stock: ConformerEncoder) -> None:
    """Raise AssertionError unless outputs, gradients and running statistics agree in a training step."""
    device = next(stock.parameters()).device
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        actual, expected = _training_step(_small_copy(ours)), _training_step(_small_copy(stock))
        # Some gradients are zero but for rounding, so each is also allowed a share of the largest.
        floor = 0.05 * max(value.norm() for name, value in expected.items() if name.startswith("the gradient"))
        for name, value in expected.items():
            allowed = _TOLERANCE * (value.norm() + (floor if name.startswith("the gradient") else 1e-3))
            if actual[name].shape != value.shape or not (actual[name] - value).norm() <= allowed:
                raise AssertionError(f"{name} differs from stock's")


def _small_copy(encoder: ConformerEncoder) -> ConformerEncoder:
    """Subsampling and the first layer in at least float32, with nothing random, shared or recorded."""
    small = shallow_copy(encoder)
    small.layers = encoder.layers[:1]
    small = _copy_with_weights(small).train()
    small.att_context_size_all, small.layer_drop_probs = [small.att_context_size], [0.0]
    small.sync_max_audio_length = False
    return small


def _copy_with_weights(module: Module) -> Module:
    new = shallow_copy(module)
    for name, child in module._modules.items():
        setattr(new, name, None if child is None else _copy_with_weights(child))
    for name, parameter in module.named_parameters(recurse=False):
        setattr(new, name, nn.Parameter(_widened(parameter)))
    for name, buffer in module.named_buffers(recurse=False):
        setattr(new, name, _widened(buffer))
    if isinstance(new, nn.SyncBatchNorm):
        new.__class__ = nn.BatchNorm1d  # type: ignore[assignment]
    # A model with this name has asked for no layer's output.
    vars(new).update(model_guid=__name__, **{name: 0.0 for name in ("p", "dropout_rate") if name in vars(new)})
    return new


def _widened(tensor: Tensor) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(dtype, copy=True)


def _training_step(encoder: ConformerEncoder) -> dict[str, Tensor]:
    parameters, factor = dict(encoder.named_parameters()), encoder.subsampling_factor
    like = next(iter(parameters.values()))
    features = noise(len(_LENGTHS), encoder._feat_in, (_LENGTHS[0] + 2) * factor, device=like.device).to(like.dtype)
    length = torch.tensor([frames * factor - row for row, frames in enumerate(_LENGTHS)], device=like.device)
    encoded, encoded_length = encoder.forward(audio_signal=features, length=length)
    output = encoded * (torch.arange(encoded.shape[2], device=like.device) < encoded_length[:, None, None])
    upstream = noise(*output.shape, device=like.device).to(output.dtype)
    gradients = torch.autograd.grad(output, list(parameters.values()), upstream)
    return {
        "the length": encoded_length.to(like.dtype),
        "the output": output.detach(),
        **{f"the gradient of {name}": gradient for name, gradient in zip(parameters, gradients, strict=True)},
        **{name: buffer for name, buffer in encoder.named_buffers() if ".running_" in name},
    }
