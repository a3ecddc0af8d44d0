"""A stock encoder and ours with the same weights, and a step to compare them on."""

import copy
import random

import torch
from nemo.collections.asr.modules import ConformerEncoder
from nemo.collections.asr.modules.conformer_encoder import ConformerEncoderAdapter
from nemo.collections.common.parts.adapter_modules import LinearAdapterConfig
from omegaconf import OmegaConf

from nemo_ext import PackedConformerEncoder
from nemo_ext.asr.encoder.packed_pass import encode

# In float64 both run the kernels' definition, but they cut subsampling into different pieces.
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
EVERY_LINEAR = ["out", "out_proj", "linear1", "linear2", *(f"linear_{name}" for name in ("q", "k", "v", "pos", "out"))]
CONTEXTS = [
    {},
    {"att_context_size": [3, 1]},
    {"att_context_size": [-1, 0]},
    {"att_context_size": [4, 1], "att_context_style": "chunked_limited"},
    {"att_context_size": [[6, 2], [6, 1], [6, 0], [-1, -1]], "att_context_style": "chunked_limited"},
    {"att_context_size": [2, 7]},
    {"att_context_size": [5, 3], "self_attention_model": "rel_pos_local_attn", "use_pytorch_sdpa": False},
]
CHOICES = {
    "feat_in": [8, 11],
    "feat_out": [-1, 7],
    "d_model": [12, 12, 48],
    "subsampling_conv_channels": [5, 17],
    "self_attention_model": ["rel_pos", "abs_pos"],
    "subsampling": ["dw_striding", "striding"],
    "subsampling_factor": [2, 4, 8],
    "causal_downsampling": [False, True],
    "conv_norm_type": ["batch_norm", "batch_norm", "layer_norm"],
    "conv_context_size": [None, "causal", [1, 3]],
    "use_bias": [True, False],
    "untie_biases": [True, False],
    "xscaling": [True, False],
    "use_pytorch_sdpa": [False, False, True],
    "stochastic_depth_drop_prob": [0.0, 0.5],
}


def stock_encoder(dtype=torch.float64, seed=0, **options):
    """With no weight or statistic left at a value, such as 0 or 1, that would hide a mistake."""
    torch.manual_seed(seed)
    stock = ConformerEncoder(**SMALL | options).to(dtype)
    for value in stock.state_dict().values():
        if value.is_floating_point():
            value.add_(0.1 * torch.randn_like(value))
    return stock


def packed_copy(stock, backend="auto", recompute=False):
    return PackedConformerEncoder.replacing(copy.deepcopy(stock), {"backend": backend, "recompute": recompute})


def packed_pass_of(stock, backend="auto", recompute=False, **options):
    """A copy of `stock` that runs the packed pass whatever it holds, so a test cannot pass by falling back."""
    ours = copy.deepcopy(stock)

    def forward(audio_signal, length, **more):
        return encode(ours, audio_signal, length, backend=backend, recompute=recompute, **options, **more)

    ours.forward = forward
    return ours


def with_linear_adapters(stock):
    """Two of them, and all else frozen."""
    dtype, stock.__class__ = stock.pre_encode.out.weight.dtype, ConformerEncoderAdapter
    for position in ("pre", "post"):
        stock.add_adapter(position, OmegaConf.structured(LinearAdapterConfig(stock.d_model, 5, norm_position=position)))
    for name, weight in stock.to(dtype).named_parameters():
        if weight.requires_grad_("adapter_layer" in name).requires_grad:
            weight.data.normal_(0, 0.3)  # They start as zeros.
    return stock


def with_lora(stock, names, adapters=1, **options):
    """Peft freezes all else."""
    from peft import LoraConfig, inject_adapter_in_model

    for index in range(adapters):
        config = LoraConfig(r=2 + index, lora_alpha=3, target_modules=names, init_lora_weights=False, **options)
        inject_adapter_in_model(config, stock, f"adapter{index}")
    for module in stock.modules():
        if hasattr(module, "lora_A"):
            module.set_adapter(list(module.lora_A))
    return stock


class GivenMasks(torch.nn.Module):
    """Stands in for stock's dropout modules, and applies our masks in turn to the padded tensors."""

    def __init__(self, dropouts, lengths):
        super().__init__()
        self.dropouts, self.starts = iter(dropouts), lengths.cumsum(0) - lengths

    def forward(self, x):
        dropout, times = next(self.dropouts), torch.arange(x.shape[-2], device=x.device)
        lines = self.starts[:, None] + times
        if x.dim() == 4:  # attention's [batch, heads, queries, keys]
            lines = lines[:, None] * x.shape[1] + torch.arange(x.shape[1], device=x.device)[:, None]
        return x * dropout.keep_mask(lines, torch.arange(x.shape[-1], device=x.device)) * dropout.scale


def features_for(encoder, lengths, padding=0, seed=0):
    """Noise in the padding too, which must not matter."""
    like, generator = next(encoder.parameters()), torch.Generator().manual_seed(seed)
    shape = (len(lengths), encoder._feat_in, max(*lengths, 1) + padding)
    return torch.randn(shape, generator=generator).to(like), torch.tensor(lengths, device=like.device)


def random_case(draw, dtype):
    """Drawn evenly: hypothesis's own choices stay close to the first of each option."""
    options = {name: draw.choice(values) for name, values in CHOICES.items()} | draw.choice(CONTEXTS)
    stock = stock_encoder(dtype, **options).train(draw.random() < 0.75)
    frozen = draw.choice([None, None, stock.pre_encode, stock.layers[0], stock.layers[1].conv])
    if frozen is not None:
        frozen.requires_grad_(False).eval()
    lengths = [draw.choice([0, 1, draw.randint(2, 20), draw.randint(20, 150)]) for _ in range(draw.randint(1, 5))]
    return stock, *features_for(stock, lengths, padding=draw.choice([0, 3, 30]) + 9 * (max(lengths) < 9))


def ran_packed(encoder, features, lengths):
    """Stock's code leaves no zeros in the padding."""
    with torch.no_grad():
        encoded, _ = copy.deepcopy(encoder)(audio_signal=torch.nn.functional.pad(features, (0, 32)), length=lengths)
    return not encoded[..., -1].any()


def valid_part(encoded, lengths):
    return encoded * (torch.arange(encoded.shape[2], device=encoded.device) < lengths[:, None, None])


def loss_of(encoded, lengths):
    weights = torch.arange(encoded.numel(), device=encoded.device).view(encoded.shape).sin()
    return (valid_part(encoded, lengths) * weights).sum()


def step(encoder, features, lengths, seed=0, autocast=None):
    """Everything that one forward and backward pass produces or changes."""
    random.seed(seed)
    torch.manual_seed(seed)
    encoder.zero_grad()
    with torch.autocast(features.device.type, autocast, enabled=autocast is not None):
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


def errors_against_stocks(actual, stocks, exact):
    """For each tensor, our distance from `exact` over stock's. A distance below one rounding counts as one rounding."""
    ratios = {}
    for name, value in exact.items():
        assert (actual[name] is None) == (value is None), name
        if value is not None and value.is_floating_point():
            rounding = torch.finfo(torch.float32).eps * float(value.norm()) + 1e-30
            ours, theirs = (float((each[name].to(value) - value).norm()) for each in (actual, stocks))
            ratios[name] = max(ours, rounding) / max(theirs, rounding)
    return ratios
