"""Whole models with the fused joint, against the same models with stock's."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from nemo.collections.asr.models import ASRModel
from nemo.collections.asr.modules import RNNTJoint
from omegaconf import OmegaConf

from nemo_ext import ExactEvaluation, FusedTransducerJoint, LengthBucketing
from nemo_ext.cli.convert.config import to_stock
from nemo_ext.cli.toys.synthetic_speech import write_corpus
from nemo_ext.switch.free_loss import free_loss
from tests.support.tiny_asr import build_model, data, make_trainer

OURS = {"_target_": "nemo.collections.ext.FusedTransducerJoint"}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """The six shortest of a corpus: stock's loss is a Python loop."""
    manifest = write_corpus(tmp_path_factory.mktemp("clips") / "digits.json", 24)
    lines = sorted(manifest.read_text().splitlines(keepends=True), key=len)
    manifest.write_text("".join(lines[:6]))
    return manifest


def fit(family, clips, joint, *, callbacks=(), prepare=lambda model: None, trainer=None, **options):
    """The model, and all that it logged at each step and in validation."""
    logged = []

    def record(trainer, *_):
        logged.append({name: float(value) for name, value in trainer.callback_metrics.items()})

    recorder = LambdaCallback(on_train_batch_end=record, on_validation_end=record)
    trainer = make_trainer(callbacks=[recorder, *callbacks], **{"log_every_n_steps": 2, **(trainer or {})})
    sets = {"train_ds": data(clips, 3), "validation_ds": data(clips, 3), "encoder": {"subsampling_factor": 8}}
    model = build_model(family, trainer, joint=joint, **sets | options)
    prepare(model)
    trainer.fit(model)
    return model, logged


def swap(model):
    FusedTransducerJoint.take_over(model.joint)


def assert_same_run(ours, stock):
    assert ours[1] == [pytest.approx(step, rel=1e-4) for step in stock[1]]
    assert list(ours[0].state_dict()) == list(stock[0].state_dict())
    torch.testing.assert_close(ours[0].state_dict(), stock[0].state_dict(), rtol=1e-4, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "accumulation"), [("rnnt", 1), ("fused", 1), ("hybrid", 2)])
def test_training_logs_and_learns_what_stock_does(family, accumulation, clips):
    trainer = {"accumulate_grad_batches": accumulation, "log_every_n_steps": 2 // accumulation}
    stock = fit(family, clips, {}, trainer=trainer)
    assert {"training_batch_wer", "val_wer", "val_loss"} <= set(stock[1][-1])
    ours = fit(family, clips, OURS, trainer=trainer)
    assert_same_run(ours, stock)
    assert to_stock(OmegaConf.to_container(ours[0].cfg)) == OmegaConf.to_container(stock[0].cfg)
    assert_same_run(fit(family, clips, {}, prepare=swap, trainer=trainer), stock)


def test_bucketing_weighs_the_loss_as_it_does_stocks(clips):
    runs = [
        fit("fused", clips, joint, callbacks=[LengthBucketing()], rnnt_reduction="mean_volume") for joint in (OURS, {})
    ]
    assert_same_run(*runs)


@pytest.mark.parametrize(("reduction", "whole_batch"), [("mean_batch", 1), ("mean_volume", 6)])
def test_exact_evaluation_gives_tdt_the_loss_of_stocks_plain_implementation(reduction, whole_batch, clips, monkeypatch):
    def validate(joint, batch_size, callbacks, prepare):
        trainer = make_trainer(callbacks=callbacks)
        options = {"compute_eval_loss": True, "rnnt_reduction": reduction, "validation_ds": data(clips, batch_size)}
        prepare(model := build_model("tdt", trainer, joint=joint, **options))
        trainer.validate(model, verbose=False)
        return float(trainer.callback_metrics["val_loss"])

    def use_plain_loss(model):
        model.joint.set_loss(type(model.loss)(model.loss._blank, reduction, "tdt_pytorch", {"durations": [0, 1, 2]}))

    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    expected = validate({}, whole_batch, [], use_plain_loss)
    assert validate(OURS, 4, [ExactEvaluation()], lambda model: None) == pytest.approx(expected, rel=1e-5)
    assert validate(OURS, 4, [], lambda model: None) != pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("family", ["rnnt", "tdt"])
@pytest.mark.parametrize("strategy", ["greedy_batch", "beam"])
def test_decoding_is_stocks_and_leaves_the_joint_its_loss(family, strategy):
    encoded, texts = torch.randn(2, 16, 5, generator=torch.Generator().manual_seed(0)), []
    for joint in ({}, OURS):
        model = build_model(family, joint=joint).eval()
        changes = {"strategy": strategy, "beam": {"beam_size": 2}, "fused_batch_size": -1}
        model.change_decoding_strategy(
            OmegaConf.merge(OmegaConf.to_container(model.cfg.decoding), changes), verbose=False
        )
        hypotheses = model.decoding.rnnt_decoder_predictions_tensor(encoded, torch.tensor([5, 3]))
        texts.append([(each.text, float(each.score)) for each in hypotheses])
    assert texts[0] == texts[1]
    assert model.joint.loss is model.loss


@pytest.mark.parametrize("family", ["rnnt", "tdt"])
def test_a_new_vocabulary_trains_and_survives_saving(family, clips, tmp_path):
    def add_letters(model):
        model.change_vocabulary([*model.joint.vocabulary, "é", "ü"])
        model.cfg.labels = list(model.joint.vocabulary)  # NeMo leaves the old ones, and could not restore the model

    model, logged = fit(family, clips, OURS | {"gradient_tolerance": 0.0}, prepare=add_letters)
    assert model.joint.loss is model.loss and 0 < logged[0]["train_loss"] < 1000
    model.save_to(str(tmp_path / "model.nemo"))
    restored = ASRModel.restore_from(str(tmp_path / "model.nemo"))
    assert model.loss._loss.blank == restored.loss._loss.blank
    assert (type(restored.joint), restored.joint.gradient_tolerance) == (FusedTransducerJoint, 0)
    torch.testing.assert_close(restored.joint.state_dict(), model.joint.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_an_exported_joint_is_stocks_graph(tmp_path):
    onnx, graphs = pytest.importorskip("onnx"), []
    for joint in ({}, OURS):
        build_model("fused", joint=joint).decoder_joint.export(str(tmp_path / "joint.onnx"))
        graph = onnx.load(tmp_path / "joint.onnx").graph
        graphs.append(([node.op_type for node in graph.node], [port.name for port in (*graph.input, *graph.output)]))
    assert graphs[0] == graphs[1]


@pytest.mark.parametrize("family", ["rnnt", "tdt", "hybrid"])
def test_stock_trains_every_weight_of_its_joint_under_the_free_loss(family, clips):
    trainer = make_trainer()
    model = build_model(family, trainer, train_ds=data(clips, 3))
    before = [each.clone() for each in model.joint.parameters()]
    with free_loss(model):
        trainer.fit(model)
    assert type(model.joint) is RNNTJoint and "forward" not in vars(model.loss._loss)
    assert not any(torch.equal(*pair) for pair in zip(before, model.joint.parameters(), strict=True))
