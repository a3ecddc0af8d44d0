import copy
import pickle
import random
from contextlib import nullcontext

import pytest
import torch
from nemo.collections.asr.modules import ConformerEncoder
from torch import nn

from nemo_ext import PackedConformerEncoder
from nemo_ext.asr.encoder import packed_pass
from nemo_ext.errors import InputError
from nemo_ext.ops.backend import BackendError
from tests.asr.encoder.pairs import PATHS, SMALL, assert_same, features_for, packed_copy, step, stock_encoder
from tests.support.logs import nemo_log
from tests.support.tf32 import Tf32


def test_one_seed_builds_stocks_weights_in_stocks_order():
    built = []
    for kind in (PackedConformerEncoder, ConformerEncoder):
        torch.manual_seed(3)
        built.append(kind(**SMALL))
    assert list(built[0].state_dict()) == list(built[1].state_dict())
    assert_same(*(list(each.parameters()) for each in built), tolerance=0)


@pytest.mark.parametrize("option", [{"backend": "fast"}, {"recompute": "yes"}])
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(InputError, match=next(iter(option))):
        PackedConformerEncoder(**SMALL | option)
    with pytest.raises(InputError, match=next(iter(option))):
        PackedConformerEncoder.replacing(stock_encoder(), option)


def test_numba_by_name_refuses_a_dtype_that_it_lacks():
    with pytest.raises(BackendError, match="float64"):
        step(ours := packed_copy(stock_encoder(), "numba"), *features_for(ours, [20]))


def test_replacing_shares_every_weight_draws_nothing_and_keeps_run_time_changes():
    stock = stock_encoder(att_context_size=[[-1, -1], [2, 1]]).eval()
    stock.set_default_att_context_size([2, 1])
    stock.layers[0].requires_grad_(False)
    before = torch.get_rng_state(), random.getstate()
    ours = PackedConformerEncoder.replacing(stock, {})
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    assert type(stock) is ConformerEncoder and not ours.training
    assert all(a is b for a, b in zip(ours.children(), stock.children(), strict=True))
    batch = features_for(stock, [50, 9])
    assert_same(step(ours, *batch), step(stock, *batch))
    ours.pos_enc = None
    assert stock.pos_enc is not None


def test_a_pickled_encoder_keeps_its_options():
    restored = pickle.loads(pickle.dumps(PackedConformerEncoder(**SMALL, backend="torch", recompute=True)))
    assert (restored.backend, restored.recompute) == ("torch", True)


def verdict(stock, backend="auto"):
    """What the switch would say of it."""
    PackedConformerEncoder.take_over(stock).set_options({"backend": backend})
    return stock.guard.unsupported_reason(stock) or stock.guard.mismatch(torch.device("cpu"), backward=True)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_passes_in_inference_mode_and_touches_nothing(path, dtype):
    with torch.inference_mode():
        stock = stock_encoder(dtype, dropout=0.1, dropout_att=0.1, dropout_emb=0.1, stochastic_depth_drop_prob=0.5)
        stock = nn.SyncBatchNorm.convert_sync_batchnorm(stock).eval()
        before = copy.deepcopy(stock.state_dict())
        assert verdict(stock, path) is None
    assert_same(stock.state_dict(), before, tolerance=0)
    assert not any(module.training for module in stock.modules())
    assert stock.layers[0].dropout.p == 0.1 and all(weight.grad is None for weight in stock.parameters())


@pytest.mark.parametrize("seed", range(6))
def test_tf32_refuses_no_sound_encoder(seed):
    torch.manual_seed(seed)
    stock = ConformerEncoder(**SMALL | {"feat_in": 40, "subsampling_factor": 8, "subsampling_conv_channels": 32})
    with Tf32():
        assert verdict(stock) is None


@pytest.mark.parametrize("rounding", [nullcontext, Tf32])
@pytest.mark.parametrize("fault", ["output", "gradient"])
def test_a_wrong_kernel_is_refused_whatever_the_rounding(monkeypatch, rounding, fault):
    encode = packed_pass.encode

    def wrong(*inputs, backend, **options):
        output, lengths = encode(*inputs, backend=backend, **options)
        excess = 0.1 * (output if fault == "output" else output - output.detach())
        return output + excess * (backend != "torch"), lengths

    monkeypatch.setattr(packed_pass, "encode", wrong)
    with rounding():
        assert f"the {fault}" in verdict(stock_encoder(torch.float32))


def test_a_setting_that_differs_a_little_shows_under_tf32_too():
    stock = stock_encoder(torch.float32)
    stock.layers[1].conv.pointwise_activation = lambda x: nn.functional.glu(1.02 * x, dim=1)
    with Tf32():
        assert "differs from stock's" in verdict(stock)


def with_hook(encoder):
    encoder.layers[1].register_forward_hook(lambda module, args, output: 2 * output)


def with_dilation(encoder):
    convolution = encoder.layers[1].conv.depthwise_conv
    convolution.dilation, convolution._left_padding, convolution._right_padding = (2,), 4, 4


def with_a_bare_norm(encoder):
    encoder.layers[1].norm_out = nn.LayerNorm(encoder.d_model, elementwise_affine=False)


def with_foreign_layer(encoder):
    encoder.layers[0].feed_forward1.activation = nn.GELU()


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        (
            {"self_attention_model": "rel_pos_local_attn", "att_context_size": [4, 4], "global_tokens": 1},
            None,
            "global",
        ),
        (
            {"subsampling": "stacking"},
            None,
            "pre_encode is a nemo.collections.asr.parts.submodules.subsampling.StackingSubsampling",
        ),
        ({"subsampling_factor": 1}, None, "pre_encode is a torch.nn.modules.linear.Linear"),
        (
            {"conv_norm_type": "group_norm2"},
            None,
            "layers.0.conv.batch_norm is a torch.nn.modules.normalization.GroupNorm",
        ),
        ({"reduction": "pooling", "reduction_factor": 2, "reduction_position": 0}, None, "reduction"),
        ({}, with_dilation, "differs from stock's"),
        ({}, with_a_bare_norm, "layers.1.norm_out has no weights"),
        ({}, with_hook, "layers.1 has a hook"),
        ({}, with_foreign_layer, "activation is a torch.nn.modules.activation.GELU"),
    ],
)
def test_what_is_not_served_runs_stocks_code_and_says_so_once(options, change, reason):
    stock = stock_encoder(**options).eval()
    ours, batch = packed_copy(stock), features_for(stock, [50, 9])
    for encoder in (ours, stock) if change else ():
        change(encoder)
    with nemo_log() as lines:
        step(ours, *batch)
        assert_same(step(ours, *batch), step(stock, *batch), tolerance=0)
    assert len(lines) == 1 and reason in lines[0]
    assert reason in verdict(stock)


def test_features_of_the_wrong_width_get_stocks_error():
    with pytest.raises(ValueError, match="should have shape"):
        packed_copy(stock_encoder())(audio_signal=torch.zeros(1, 3, 20), length=torch.tensor([20]))
