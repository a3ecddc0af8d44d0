"""A stock encoder and ours with the same weights, and a step to compare them on."""

import copy
import random

import torch
from nemo.collections.asr.modules import ConformerEncoder

from nemo_ext import PackedConformerEncoder

# The CPU's path, and the one that a GPU takes.
PATHS = ("auto", "torch")
SMALL = {
    "feat_in": 11,
    "n_layers": 2,
    "d_model": 12,
    "n_heads": 2,
    "ff_expansion_factor": 2,
    "subsampling": "dw_striding",
    "subsampling_factor": 4,
    "subsampling_conv_channels": 5,
    "conv_kernel_size": 5,
    "pos_emb_max_len": 50,
    "dropout": 0.0,
    "dropout_pre_encoder": 0.0,
    "dropout_emb": 0.0,
}


def stock_encoder(dtype=torch.float64, **options):
    """With no weight or statistic left at a value, such as 0 or 1, that would hide a mistake."""
    torch.manual_seed(0)
    stock = ConformerEncoder(**SMALL | options).to(dtype)
    for value in stock.state_dict().values():
        if value.is_floating_point():
            value.add_(0.1 * torch.randn_like(value))
    return stock


def packed_copy(stock, backend="auto", recompute=False):
    return PackedConformerEncoder.replacing(copy.deepcopy(stock), {"backend": backend, "recompute": recompute})


def features_for(encoder, lengths, padding=0, seed=0):
    """Noise in the padding too, which must not matter."""
    like, generator = next(encoder.parameters()), torch.Generator().manual_seed(seed)
    shape = (len(lengths), encoder._feat_in, max(*lengths, 1) + padding)
    return torch.randn(shape, generator=generator).to(like), torch.tensor(lengths, device=like.device)


def valid_part(encoded, lengths):
    return encoded * (torch.arange(encoded.shape[2], device=encoded.device) < lengths[:, None, None])


def loss_of(encoded, lengths):
    weights = torch.arange(encoded.numel(), device=encoded.device).view(encoded.shape).sin()
    return (valid_part(encoded, lengths) * weights).sum()


def step(encoder, features, lengths, seed=0):
    """Everything that one forward and backward pass produces or changes."""
    random.seed(seed)
    torch.manual_seed(seed)
    encoder.zero_grad()
    encoded, encoded_lengths = encoder(audio_signal=features, length=lengths)
    loss_of(encoded, encoded_lengths).backward()
    return {"output": valid_part(encoded, encoded_lengths).detach(), "lengths": encoded_lengths, **state_of(encoder)}


def state_of(encoder):
    gradients = {name: weight.grad for name, weight in encoder.named_parameters()}
    return gradients | {name: value.clone() for name, value in encoder.named_buffers() if "batch_norm" in name}


def assert_same(actual, expected, tolerance=1e-8):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def relative_error(actual, expected):
    """Over all the tensors of two results of `step`."""
    actual, expected = (torch.cat([value.double().flatten() for value in each.values()]) for each in (actual, expected))
    return float((actual - expected).norm() / expected.norm())
