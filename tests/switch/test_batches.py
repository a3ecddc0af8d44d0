"""Under the switch a job gets stock's batches, and a long one does not end it."""

import itertools

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.checkpoint import checkpoint

from nemo_ext import Accelerate, PackedConformerEncoder
from nemo_ext.asr.encoder.packed_pass import encode
from nemo_ext.asr.encoder.stock_dropouts import drawing_as_stock
from nemo_ext.cli.profile.replay import Inspection
from nemo_ext.ops import activation_budget
from nemo_ext.ops.stock_draws import skip
from tests.asr.encoder.pairs import (
    assert_same,
    features_for,
    loss_of,
    packed_copy,
    stock_encoder,
    with_linear_adapters,
    with_lora,
)
from tests.switch.jobs import fit, model_of, our_modules

DROPOUTS = dict.fromkeys(("dropout", "dropout_att", "dropout_emb", "dropout_pre_encoder"), 0.1)
JOINT = {"joint": {"jointnet": {"dropout": 0.2}, "masking_prob": 0.1}}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("ctc", {}),
        pytest.param("rnnt", JOINT, marks=pytest.mark.slow),
        pytest.param("fused", JOINT, marks=pytest.mark.slow),
    ],
)
def test_every_epoch_has_stocks_batches_despite_dither_and_dropout(corpus, family, options):
    options = options | {"preprocessor": {"dither": 1e-5, "exact_pad": family == "ctc"}, "encoder": DROPOUTS}

    def batches(*callbacks):
        seen, model = [], model_of(family, corpus, loader={"shuffle": True}, **options)
        note = LambdaCallback(on_train_batch_start=lambda *args: seen.append(args[2][1].tolist()))
        torch.manual_seed(1)
        _, log = fit(model, note, *callbacks, max_epochs=3, limit_train_batches=1)
        assert "stock's code" not in log and len(our_modules(model)) == len(callbacks) * (3 + (family != "ctc"))
        return seen

    expected = batches()
    assert batches(Accelerate()) == expected and expected[0] != expected[1]


def with_lora_that_drops_out(encoder):
    return with_lora(encoder, ["linear_q", "linear_pos", "linear2", "pre_encode.out"], lora_dropout=0.1)


def with_adapters_that_drop_out(encoder):
    for adapter in (each for each in with_linear_adapters(encoder).modules() if hasattr(each, "adapter_strategy")):
        adapter.dropout, adapter.adapter_strategy.stochastic_depth = torch.nn.Dropout(0.1), 0.2
    return encoder


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"use_pytorch_sdpa": True, "dropout": 1.0}, None),
        ({"self_attention_model": "rel_pos_local_attn", "att_context_size": [4, 3]}, None),
        ({"self_attention_model": "abs_pos", "stochastic_depth_drop_prob": 0.5, "causal_downsampling": True}, None),
        ({}, with_lora_that_drops_out),
        ({}, with_adapters_that_drop_out),
    ],
)
def test_a_packed_pass_leaves_the_generator_where_stocks_does(options, change):
    stock = (change or (lambda each: each))(stock_encoder(torch.float32, **DROPOUTS | options)).train()
    features, lengths = features_for(stock, [70, 33, 9], padding=8)
    torch.manual_seed(0)
    stock(audio_signal=features, length=lengths)
    expected = torch.rand(4)
    ours, outputs = PackedConformerEncoder.take_over(stock), []
    torch.manual_seed(0)
    for _ in range(2):
        with drawing_as_stock(ours, features, is_subsampled=False):
            outputs.append(encode(ours, features, lengths, backend="torch", recompute=False)[0])
        assert len(outputs) == 2 or torch.rand(4).equal(expected)
    assert not outputs[0].equal(outputs[1])


@pytest.mark.parametrize(("drawn", "skipped"), [(0, 0), (0, 624), (1, 623), (623, 625), (624, 100_003)])
def test_skipping_is_drawing(drawn, skipped):
    generator = torch.Generator().manual_seed(5)
    expected = torch.rand(drawn + skipped + 700, generator=generator)[-700:]
    torch.rand(drawn, generator=generator.manual_seed(5))
    skip(generator, skipped)
    assert torch.rand(700, generator=generator).equal(expected)


def test_the_encoder_recomputes_by_default_only_when_memory_is_short(corpus, monkeypatch):
    def run(**options):
        model, inspection = model_of("ctc", corpus, encoder={"n_layers": 4}), Inspection()
        fit(model, Accelerate(front_end=False, encoder=options), inspection, max_steps=1)
        return inspection.kept_bytes, model.state_dict()

    (everything, weights), (by_default, _) = run(recompute=False), run()
    budgeted, _ = run(activation_budget=everything // 2)
    monkeypatch.setattr(activation_budget, "free_bytes", lambda device: 0)
    least, same_weights = run()
    assert least < budgeted < 0.7 * everything and by_default == everything == run(recompute=False)[0]
    torch.testing.assert_close(same_weights, weights, rtol=0, atol=0)


def test_a_budget_serves_a_second_run_of_the_same_model(corpus):
    model = model_of("ctc", corpus)
    for _ in range(2):
        fit(model, Accelerate(encoder={"activation_budget": "1GiB"}), max_steps=1)
    assert (model.encoder.recompute, model.encoder.activation_budget) == ("auto", "1GiB")


def test_a_checkpointed_encoder_has_stocks_gradients_though_memory_runs_short_between_its_passes(monkeypatch):
    free = itertools.cycle([2**40, 0])
    monkeypatch.setattr(activation_budget, "free_bytes", lambda device: next(free))
    stock = stock_encoder()
    ours, (features, lengths) = packed_copy(stock, recompute="auto"), features_for(stock, [50, 19])
    for encoder in (ours, stock):
        loss_of(*checkpoint(encoder, audio_signal=features, length=lengths, use_reentrant=False)).backward()
    assert_same(*([weight.grad for weight in each.parameters()] for each in (ours, stock)))
