"""Whatever a script changes, before the swap or after it, it gets stock's result."""

import copy
import functools
import pickle
from collections import OrderedDict

import pytest
import torch
from nemo.collections.asr.losses.rnnt import RNNTLoss
from nemo.collections.asr.models import ASRModel, EncDecRNNTModel
from nemo.collections.asr.modules import ConformerEncoder, RNNTJoint
from nemo.collections.asr.parts.preprocessing.features import FilterbankFeatures
from nemo.collections.asr.parts.submodules.conformer_modules import ConformerFeedForward
from nemo.core.classes.common import typecheck
from torch import nn
from torch.nn.utils import parametrize, prune

from nemo_ext import FastSpecAugment, FusedMelPreprocessor, PackedConformerEncoder, accelerate
from nemo_ext.switch.watch import Watch
from tests.support.logs import nemo_log
from tests.support.tiny_asr import LABELS, WIDTH, build_model
from tests.switch.jobs import (
    MASKS,
    as_if_built_by,
    batch_of,
    on_stock_and_switched,
    our_modules,
    packed_passes,
    the_variable,
    train_by_hand,
)

OPTIONS = {"spec_augment": MASKS | {"time_masks": 2, "time_width": 4}, "encoder": {"n_layers": 2}}
ADAPTER = {"_target_": "nemo.collections.common.parts.adapter_modules.LinearAdapter", "in_features": WIDTH, "dim": 4}


class Linear(nn.Module):
    """As peft wraps a layer, under the name of torch's."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x) + 0.5 * x[..., :1]


class Marked(torch.Tensor):
    """As torchao's weights are."""


def doubled(method):
    return functools.wraps(method)(lambda *args, **kwargs: 2 * method(*args, **kwargs))


def dilate(model, patch):
    convolution = model.encoder.layers[1].conv.depthwise_conv
    convolution.dilation, convolution._left_padding, convolution._right_padding = (2,), 2, 2


def hook_every_module(model, patch):
    patch.setattr(nn.modules.module, "_global_forward_hooks", OrderedDict())  # so that it ends with the script
    nn.modules.module.register_module_forward_hook(
        lambda module, _, output: 1.1 * output if isinstance(module, nn.Linear) else None
    )


def subclass_a_weight(model, patch):
    layer = model.encoder.layers[1].feed_forward1.linear1
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Marked))


def set_on(path, name, value):
    return lambda model, patch: setattr(model.get_submodule(path), name, value(model) if callable(value) else value)


# Each change, and a part of the line that the log must have. None means that ours serves it.
CHANGES = {
    "dilation": (dilate, "differs from stock's"),
    "a bare norm": (
        set_on("encoder.layers.1", "norm_out", lambda _: nn.LayerNorm(WIDTH, elementwise_affine=False)),
        "has no weights",
    ),
    "a wrapped layer": (
        set_on(
            "encoder.layers.1.self_attn", "linear_q", lambda model: Linear(model.encoder.layers[1].self_attn.linear_q)
        ),
        "linear_q is a tests.switch.test_changes.Linear",
    ),
    "a method on an instance": (
        set_on(
            "encoder.layers.1.self_attn",
            "rel_shift",
            lambda model: doubled(model.encoder.layers[1].self_attn.rel_shift),
        ),
        "rel_shift has been replaced",
    ),
    "a method on a class": (
        lambda _, patch: patch.setattr(ConformerFeedForward, "forward", doubled(ConformerFeedForward.forward)),
        "ConformerFeedForward.forward is not stock's code",
    ),
    "a global hook": (hook_every_module, "global module hook"),
    "a tensor subclass": (subclass_a_weight, "weight is a tests.switch.test_changes.Marked"),
    "pruning": (
        lambda model, _: prune.l1_unstructured(model.encoder.layers[1].self_attn.linear_v, "weight", 0.5),
        "hook",
    ),
    "a parametrization": (
        lambda model, _: parametrize.register_parametrization(model.encoder.pre_encode.out, "weight", nn.Tanh()),
        "ParametrizedLinear",
    ),
    "the look-ahead": (lambda model, _: model.encoder.set_default_att_context_size([2, 0]), None),
    "a layer fewer": (lambda model, _: model.encoder.layers.__delitem__(0), None),
    "a counter": (set_on("encoder", "steps_taken", 3), None),
    "pre-emphasis": (set_on("preprocessor.featurizer", "preemph", 0.5), None),
    "the transform": (
        lambda _, patch: patch.setattr(FilterbankFeatures, "log_zero_guard_value_fn", lambda self, x: 0.1),
        "log_zero_guard_value_fn is not stock's code",
    ),
    "no time masks": (set_on("spec_augmentation.spec_augment", "time_masks", 0), None),
    "a mask value": (set_on("spec_augmentation.spec_augment", "mask_value", -3.0), None),
    "a wrapped projection": (set_on("joint", "enc", lambda model: Linear(model.joint.enc)), "enc is a tests."),
    "the model's loss": (set_on("", "loss", lambda _: RNNTLoss(len(LABELS), "sum", "pytorch")), None),
    "a hook on the loss": (
        lambda model, _: model.loss.register_forward_hook(lambda *call: 2 * call[2]),
        "the loss has a hook",
    ),
    "a hook on the logits": (
        lambda model, _: model.joint.register_forward_hook(lambda *call: call[2] - 1),
        "expects logits",
    ),
    "a compiled joint": (lambda model, _: model.joint.compile(backend="eager"), "expects logits"),
}


def trained_with(change, step, family="rnnt"):
    def script():
        model = build_model(family, **OPTIONS)
        with pytest.MonkeyPatch.context() as patch, packed_passes() as passes:
            losses = train_by_hand(model, 2, lambda now: change(model, patch) if now == step else None)
        return losses, model.state_dict(), len(passes)

    return script


def assert_same_training(expected, actual):
    assert actual[0] == pytest.approx(expected[0], rel=1e-4)
    torch.testing.assert_close(actual[1], expected[1], atol=2e-5, rtol=1e-3, check_dtype=False)


@pytest.mark.parametrize("step", [pytest.param(0, marks=pytest.mark.slow), 1], ids=["before", "after"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_served_or_runs_stocks_code_with_a_line_in_the_log(name, step):
    change, line = CHANGES[name]
    expected, actual, log = on_stock_and_switched(trained_with(change, step))
    assert_same_training(expected, actual)
    assert line in log if line else "stock's code" not in log and actual[2] == 2


def test_a_fused_joint_keeps_the_loss_that_the_script_gave_it():
    def change(model, patch):
        model.joint.set_loss(RNNTLoss(len(LABELS), "sum", "pytorch"))

    expected, actual, log = on_stock_and_switched(trained_with(change, 0, "fused"))
    assert_same_training(expected, actual)
    assert "FusedTransducerJoint" in log and "stock's code" not in log


def test_a_subclass_that_needs_the_logits_reads_stocks_flag():
    class NeedsLogits(EncDecRNNTModel):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)["loss"]
            return {"loss": loss * (2 if self.joint.fuse_loss_wer else 1)}

    expected, actual, log = on_stock_and_switched(trained_with(lambda model, _: as_if_built_by(NeedsLogits, model), 0))
    assert_same_training(expected, actual)
    assert actual[2] == 2 and "stock's code" not in log


def test_our_code_runs_again_once_a_hook_is_removed():
    model, handles = build_model("ctc"), []

    def toggle(step):
        handles.pop().remove() if handles else handles.append(model.encoder.layers[0].register_forward_hook(print))

    with the_variable(), packed_passes() as passes:
        train_by_hand(model, 1)
        train_by_hand(model, 4, toggle)
    assert len(passes) == 3


def test_nothing_walks_the_modules_while_nothing_changes(monkeypatch):
    model, watches, build = build_model("rnnt", **OPTIONS), [], Watch.__init__

    def count_from_the_third_step(step):
        model.encoder.layers[0].dropout.p = step * 1e-9  # as a schedule sets it
        if step == 2:
            monkeypatch.setattr(Watch, "__init__", lambda *args, **kwargs: watches.append(build(*args, **kwargs)))

    with the_variable(), packed_passes() as passes:
        train_by_hand(model, 4, count_from_the_third_step)
    assert len(passes) == 4 and watches == []


def test_a_torch_func_transform_runs_stocks_code():
    def script():
        model = build_model("ctc")
        train_by_hand(model, 1)
        features, lengths = torch.randn(2, WIDTH, 20), torch.tensor([20, 20])
        with typecheck.disable_checks():
            slope = torch.func.grad(lambda x: model.encoder(audio_signal=x, length=lengths)[0].sin().sum())
            return slope(features)

    expected, actual, log = on_stock_and_switched(script)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    assert "torch.func" in log


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["1", "-encoder"])
def test_an_encoder_compiles_whole_as_stocks_does(variable):
    torch.compiler.reset()
    with the_variable(variable), nemo_log() as lines, typecheck.disable_checks():
        train_by_hand(model := build_model("ctc"), 1)
        inputs = {"audio_signal": torch.randn(2, WIDTH, 20), "length": torch.tensor([20, 9])}
        actual = torch.compile(model.encoder, backend="eager", fullgraph=True)(**inputs)
        torch.testing.assert_close(actual, copy.deepcopy(model.encoder)(**inputs))
    assert sum("the script compiles it" in line for line in lines) == (variable == "1")


def test_a_switched_module_is_copied_and_pickled_as_stocks():
    with the_variable():
        train_by_hand(model := build_model("rnnt", **OPTIONS), 1)
    for module, kind in ((model.encoder, ConformerEncoder), (model.joint, RNNTJoint)):
        assert type(module) is not kind and type(copy.deepcopy(module)) is kind
        assert b"nemo_ext" not in (stored := pickle.dumps(module)) and type(pickle.loads(stored)) is kind


@pytest.mark.parametrize("replaces", [True, False])
def test_adapters_are_taken_or_refused_as_in_stock_and_the_file_restores(tmp_path, replaces):
    def script():
        encoder = {"_target_": "nemo.collections.asr.modules.conformer_encoder.ConformerEncoder"}
        train_by_hand(model := build_model("ctc", encoder=encoder), 1)
        if replaces:
            model.replace_adapter_compatible_modules()
        try:
            model.add_adapter("encoder:extra", ADAPTER)
        except Exception as error:
            return type(error)
        losses = train_by_hand(model)
        model.save_to(tmp_path / "model.nemo")
        return pytest.approx(losses, rel=1e-4), list(ASRModel.restore_from(tmp_path / "model.nemo").state_dict())

    expected, actual, _ = on_stock_and_switched(script)
    assert isinstance(expected, tuple) == replaces
    assert (actual[0].expected, actual[1]) == expected if replaces else actual == expected


def test_a_module_that_the_user_named_follows_stocks_children_and_methods():
    features, lengths = torch.ones(2, 8, 50), torch.tensor([50, 50])
    augment = FastSpecAugment(time_masks=5)
    augment.spec_augment.time_masks = 0
    assert augment(input_spec=features, length=lengths).equal(features)

    (audio, lengths, *_), ours = batch_of(), FusedMelPreprocessor(normalize=None).eval()
    audio = 1000 * audio  # far above the logarithm's guard
    before, _ = ours(input_signal=audio, length=lengths)
    ours.featurizer.stft = doubled(ours.featurizer.stft)
    after, _ = ours(input_signal=audio, length=lengths)
    torch.testing.assert_close(after[0, :, :50], before[0, :, :50] + torch.tensor(4).log(), atol=1e-2, rtol=0)


def test_accelerate_keeps_the_objects_and_their_hooks():
    model, calls = build_model("ctc", **OPTIONS), []
    modules = dict(model.named_children())
    for module in (model.preprocessor, model.preprocessor.featurizer):
        module.register_forward_hook(lambda module, *_: calls.append(module))
    train_by_hand(accelerate(model), 1)
    assert dict(model.named_children()) == modules and our_modules(model) == {"front_end", "spec_augment"}
    assert calls == [model.preprocessor.featurizer, model.preprocessor]


@pytest.mark.parametrize(
    "options", [{"modules": ["front_end", "joint"]}, {"modules": "all", "spec_augment": {"time_warp": -1}}]
)
def test_a_failure_half_way_leaves_the_model_as_it_was(options):
    model = build_model("ctc", **OPTIONS)

    def state():
        return [(type(part), set(vars(part)), list(part._buffers)) for part in model.modules()], str(model.cfg)

    before = state()
    with pytest.raises(ValueError, match=r"has no joint|time_warp"):
        accelerate(model, **options)
    assert state() == before


@pytest.mark.parametrize("value", ["???", "${nowhere}"])
def test_accelerate_takes_a_config_with_values_that_nothing_reads(value):
    model = build_model("ctc")
    model.cfg.optim.lr = value
    assert type(accelerate(model, modules="all").encoder) is PackedConformerEncoder
