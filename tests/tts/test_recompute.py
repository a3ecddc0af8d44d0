"""`recompute` and `activation_budget`, against what is alive after the forward pass."""

import functools
import gc

import pytest
import torch
from omegaconf import open_dict

from nemo_ext import OffloadedEasyMagpieTTSModel as Ours
from nemo_ext.cli.bench.emtts import memory as emtts_memory
from nemo_ext.errors import InputError
from nemo_ext.ops import activation_budget
from tests.support import single_turn_emtts, tiny_emtts
from tests.tts.test_lean import LOCAL, step_of
from tests.tts.test_user_speech import conversation

pytestmark = [pytest.mark.xdist_group("lean_emtts"), pytest.mark.filterwarnings("ignore:You are trying to `self.log")]
HYBRID = {
    "hidden_size": 32,
    "num_hidden_layers": 6,
    "hybrid_override_pattern": "*-*-*-",
    "vocab_size": 8,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


@functools.cache
def model_and_batch(family):
    if family == "hybrid":  # Its layers are of two kinds.
        model = tiny_emtts.build_model(Ours, decoder_type="nemotron_h", nemotron_h_config=HYBRID, **LOCAL)
        return model, tiny_emtts.make_batch(rows=4, frames=30)
    model = single_turn_emtts.build_model(
        Ours, layers=6, cfg_unconditional_prob=0.0, dropout_text_input_prob=0.0, phoneme_corruption_batch_prob=0.0
    )
    for layer in model.decoder.layers:
        layer.self_attn.attention_dropout = 0.1
    return model, single_turn_emtts.make_batch(model)


def configured(model, recompute, budget=None):
    with open_dict(model.cfg):
        model.cfg.recompute, model.cfg.activation_budget = recompute, budget
    return model


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("family", ["qwen", "hybrid"])
def test_a_step_stays_within_any_budget_that_can_be_met_and_recomputes_little_more_than_it_must(family, mixed):
    model, batch = model_and_batch(family)

    def kept(*options):
        return emtts_memory.bytes_kept(configured(model, *options), batch, mixed=mixed)

    most, least = kept(False), kept("auto", 1000)
    assert kept(True) < least < most
    assert kept("auto", round(1.1 * most)) == most
    for share in (0.3, 0.6, 0.9):
        budget = round(least + share * (most - least))
        assert budget - 0.5 * (most - least) < kept("auto", budget) <= budget


@pytest.mark.parametrize("family", ["qwen", "hybrid", "multi-turn"])
def test_a_step_leaves_no_activation_for_the_garbage_collector_to_free(family):
    if family == "multi-turn":
        model = tiny_emtts.build_model(Ours, **tiny_emtts.MULTI_TURN, mask_user_on_loss=True)
        batch = conversation(model)
    else:
        model, batch = model_and_batch.__wrapped__(family)  # Its config lacks our options.
    model.training_step(batch, 0)  # The first step compares itself with stock's.
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)  # What a collection finds goes to `gc.garbage`.
    try:
        model.training_step(batch, 0).backward()
        gc.collect()
        assert not [each.shape for each in gc.garbage if type(each) is torch.Tensor and each.requires_grad]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize("family", ["qwen", "hybrid"])
def test_the_gradients_and_the_random_numbers_are_the_same_bit_for_bit(family):
    model, batch = model_and_batch(family)
    expected = step_of(configured(model, False), batch)
    for options in ((True,), ("auto", 1000), ("auto",)):
        torch.testing.assert_close(step_of(configured(model, *options), batch), expected, rtol=0, atol=0)


def test_without_a_budget_a_step_recomputes_only_when_the_device_is_short_of_memory(monkeypatch):
    model, batch = model_and_batch("qwen")
    most = emtts_memory.bytes_kept(configured(model, False), batch, mixed=False)
    assert emtts_memory.bytes_kept(configured(model, "auto"), batch, mixed=False) == most
    monkeypatch.setattr(activation_budget, "free_bytes", lambda _: most / 2)
    assert emtts_memory.bytes_kept(model, batch, mixed=False) < most


def test_a_decoder_that_recomputes_by_itself_is_left_to_it_when_memory_is_short(monkeypatch):
    model = tiny_emtts.build_model(Ours, decoder_type="nemotron_h", nemotron_h_config=HYBRID)
    batch = tiny_emtts.make_batch()
    expected = step_of(model, batch)
    model.decoder.gradient_checkpointing = True
    # Not reentrant, as Transformers has it. Many of its releases wrap a layer's `__call__`, as this decoder does.
    checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
    monkeypatch.setattr(torch.utils.checkpoint, "checkpoint", checkpoint)
    monkeypatch.setattr(activation_budget, "free_bytes", lambda _: 0)
    torch.testing.assert_close(step_of(model, batch), expected, rtol=0, atol=0)
    with pytest.raises(InputError, match="own gradient checkpointing is on"):
        configured(model, True).training_step(batch, 0)


def test_a_compiled_decoder_trains_as_it_is_and_refuses_a_budget():
    model, batch = tiny_emtts.build_model(Ours), tiny_emtts.make_batch()
    expected = model.training_step(batch, 0)
    model.decoder.layers[0].compile(backend="eager")
    with torch.compiler.set_stance("force_eager"):
        assert model.training_step(batch, 0) == expected
    with pytest.raises(InputError, match="because the decoder is compiled"):
        configured(model, "auto", "1GiB").training_step(batch, 0)
