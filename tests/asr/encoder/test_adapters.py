"""Linear adapters and LoRA on packed frames."""

import copy

import pytest
import torch

from nemo_ext.asr.encoder.blocks import Seeds
from nemo_ext.asr.encoder.packed_pass import encode
from nemo_ext.cli.measuring.tally import Tally
from tests.asr.encoder.pairs import (
    EVERY_LINEAR,
    GivenMasks,
    assert_same,
    features_for,
    packed_pass_of,
    step,
    stock_encoder,
    with_linear_adapters,
    with_lora,
)

LENGTHS = [90, 0, 37, 4]


def assert_trains_as_stock(stock, target):
    stock = stock.to(target.device)
    features, lengths = features_for(stock, LENGTHS)
    actual = step(packed_pass_of(stock, target.backend), features, lengths)
    expected = step(copy.deepcopy(stock).double(), features.double(), lengths)
    torch.testing.assert_close(
        actual, expected, rtol=1e-3, atol=2e-3 if target.device == "cuda" else 2e-4, check_dtype=False
    )


def test_two_linear_adapters_on_a_frozen_encoder_train_as_in_stock(target):
    assert_trains_as_stock(with_linear_adapters(stock_encoder(torch.float32)), target)


def test_two_loras_on_every_linear_layer_train_as_in_stock(target):
    assert_trains_as_stock(with_lora(stock_encoder(torch.float32, feat_out=7), EVERY_LINEAR, adapters=2), target)


@pytest.mark.parametrize(
    "changes",
    [["disable"], ["merge"], ["merge", "disable"], ["merge", "unmerge"], ["only the second"], ["disable", "enable"]],
    ids=" then ".join,
)
def test_lora_that_is_switched_between_steps_follows_peft(changes):
    stock = with_lora(stock_encoder(), ["linear_q", "linear_v", "linear2"], adapters=2)
    stock.layers[0].norm_conv.requires_grad_()  # so that something trains whatever is off
    ours, batch = packed_pass_of(stock), features_for(stock, LENGTHS)
    actions = {
        "disable": lambda layer: layer.enable_adapters(False),
        "enable": lambda layer: layer.enable_adapters(True),
        "merge": lambda layer: layer.merge(),
        "unmerge": lambda layer: layer.unmerge(),
        "only the second": lambda layer: layer.set_adapter("adapter1"),
    }
    for change in changes:
        for module in (*ours.modules(), *stock.modules()):
            if hasattr(module, "lora_A"):
                actions[change](module)
        assert_same(step(ours, *batch), step(stock, *batch))


@pytest.mark.parametrize("recompute", [False, True])
def test_stock_given_our_masks_has_our_gradients_under_loras_dropout(monkeypatch, target, recompute):
    names = ["linear1", "linear_k", "linear_v", "linear_out"]
    stock = with_lora(stock_encoder(torch.float32, n_layers=1), names, lora_dropout=0.3).to(target.device)
    features, lengths = features_for(stock, LENGTHS)
    drawn, draw = [], Seeds.dropout
    monkeypatch.setattr(Seeds, "dropout", lambda *args: drawn.append(draw(*args)) or drawn[-1])
    actual = step(packed_pass_of(stock, target.backend, recompute=recompute), features, lengths)

    masks = GivenMasks([each for each in drawn if each.seeds is not None], actual["lengths"])
    for module in list(stock.double().modules()):
        if hasattr(module, "lora_A"):
            module.lora_dropout["adapter0"] = masks
    expected = step(stock, features.double(), lengths)
    assert next(masks.dropouts, None) is None
    torch.testing.assert_close(
        actual, expected, rtol=1e-3, atol=2e-3 if target.device == "cuda" else 2e-4, check_dtype=False
    )


def test_frozen_layers_skip_their_weights_products_and_keep_less():
    def costs(encoder):
        with Tally() as tally:
            encoded, _ = encode(encoder, *features_for(encoder, [400]), backend="numba", recompute=False)
            kept, forward = tally.bytes_alive(), sum(launch.flops for launch in tally.launches)
            encoded.sum().backward()
        return kept, sum(launch.flops for launch in tally.launches) / forward

    stock = stock_encoder(torch.float32, d_model=64, subsampling_conv_channels=64, pos_emb_max_len=400)
    costs(stock)  # The kernels' probe runs in the first pass.
    frozen = copy.deepcopy(stock).requires_grad_(False)
    frozen.layers[0].norm_feed_forward1.requires_grad_()
    (all_kept, all_passes), (kept, passes) = costs(stock), costs(frozen)
    contexts, feed_forwards, stem_result = 2 * 100 * 64 * 4, 2 * 100 * 128 * 4, 100 * 3 * 64 * 4
    assert kept <= all_kept - contexts - feed_forwards - stem_result
    assert passes < 2 < 2.9 < all_passes
