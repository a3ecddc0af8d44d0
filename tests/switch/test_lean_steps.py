"""EasyMagpieTTS under the switch: with no Trainer, as the inference class, and after a script has changed it."""

import pytest
import torch
from torch import nn

pytest.importorskip("nemo.collections.tts.models.easy_magpietts")

from nemo.collections.tts.models.easy_magpietts_inference import EasyMagpieTTSInferenceModel

from nemo_ext import OffloadedEasyMagpieTTSModel
from nemo_ext.tts.lean import generation, lean_steps
from tests.support.logs import nemo_log
from tests.support.tiny_emtts import Stock, build_model, make_batch
from tests.switch.jobs import the_variable_for_tts, turned_on
from tests.tts.test_lean import LOCAL, assert_within, step_of

pytestmark = pytest.mark.filterwarnings("ignore:You are trying to `self.log")


class LowRank(nn.Module):
    """As peft wraps a layer: `weight` is still the base's."""

    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, nn.Parameter(torch.zeros(base.out_channels, base.in_channels, 1))

    @property
    def weight(self):
        return self.base.weight

    def forward(self, x):
        return self.base(x) + nn.functional.conv1d(x, self.extra)


class FavoursTheStart(nn.CrossEntropyLoss):
    def forward(self, logits, targets):
        losses = super().forward(logits, targets)
        return losses * (1 + (torch.arange(losses.shape[-1]) < 5))


def add_lora(model):
    layer = model.local_transformer.layers[0].pos_ff.proj
    layer.conv = LowRank(layer.conv)


def replace_the_loss(model):
    model.cross_entropy_loss = FavoursTheStart(reduction="none")


def add_a_final_norm(model):
    model.local_transformer.norm_out = nn.LayerNorm(16)


def turn_dropout_on(model):
    model.local_transformer.dropout.p = 0.5


def replace_a_method(model):
    stock = model.compute_loss
    model.compute_loss = lambda logits, *rest: stock(logits * torch.arange(logits.shape[1])[:, None], *rest)


def replace_a_helper(model):
    stock = model._lt_helper.compute_logits
    model._lt_helper.compute_logits = lambda *args, **kwargs: 2 * stock(*args, **kwargs)


CHANGES = {
    replace_a_helper: "its own compute_logits",
    add_lora: "conv is a tests.switch.test_lean_steps.LowRank",
    replace_the_loss: "FavoursTheStart",
    add_a_final_norm: "differs from stock's",
    turn_dropout_on: "dropout is on",
    replace_a_method: "its own compute_loss",
}


@pytest.mark.parametrize("kind", [Stock, pytest.param(OffloadedEasyMagpieTTSModel, marks=pytest.mark.slow)])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_step_gets_stocks_step(kind, change):
    stock, ours = build_model(**LOCAL), build_model(kind, **LOCAL)
    with nemo_log() as lines, lean_steps(ours):
        step_of(ours, make_batch())
        lines.clear()
        for model in (stock, ours):
            change(model)
        for _ in range(2):
            assert_within(step_of(ours, make_batch()), step_of(stock, make_batch()))
    assert len(lines) == 1 and CHANGES[change] in lines[0]


def test_the_inference_class_generates_stocks_codes_by_the_lean_steps(monkeypatch):
    model = build_model(EasyMagpieTTSInferenceModel, generated_steps=0, **LOCAL).eval()
    draws, sample = [], generation.sampled_codes

    def generated():
        torch.manual_seed(0)
        return model.infer_batch(make_batch(), 6, use_local_transformer_for_inference=True).predicted_codes

    def counted(model, *args, **kwargs):
        draws.append(model)
        return sample(model, *args, **kwargs)

    expected, attributes = generated(), set(vars(model))
    monkeypatch.setattr(generation, "sampled_codes", counted)
    with the_variable_for_tts(), nemo_log() as lines:
        assert generated().equal(expected) and generated().equal(expected)
    assert turned_on("\n".join(lines)) == {"tts_step"} and draws.count(model) >= 2
    assert set(vars(model)) == attributes | {"_guard"}


def test_a_plain_loop_gets_the_lean_step():
    expected = step_of(build_model(**LOCAL), make_batch())
    with the_variable_for_tts(), nemo_log() as lines:
        assert_within(step_of(build_model(**LOCAL), make_batch()), expected)
    assert turned_on("\n".join(lines)) == {"tts_step"} and not any("stock's steps" in line for line in lines)
