"""The oracle is stock's joint with stock's losses."""

import copy
import pickle
import random
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nemo.collections.asr.losses.rnnt import RNNTLoss
from nemo.collections.asr.modules import RNNTJoint
from nemo.collections.common.parts.adapter_modules import LinearAdapterConfig
from omegaconf import OmegaConf

from nemo_ext import FusedTransducerJoint
from nemo_ext.errors import InputError
from nemo_ext.ops.transducer import reference
from tests.support.logs import nemo_log
from tests.support.tf32 import Tf32
from tests.support.transducer_cases import assert_same

VOCABULARY, DURATIONS = 7, [0, 1, 3]
TDT = {"loss_name": "tdt_pytorch", "durations": DURATIONS, "sigma": 0.05}


@pytest.fixture(autouse=True, scope="module")
def stock_tdt_stays_on_the_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
        yield


def build(kind, loss=None, reduction="mean_batch", activation="relu", dropout=0.0, **options):
    loss = dict(loss or {})
    name, extra = loss.pop("loss_name", "default"), len(loss.get("durations", []))
    torch.manual_seed(0)
    jointnet = {"encoder_hidden": 6, "pred_hidden": 5, "joint_hidden": 12, "activation": activation, "dropout": dropout}
    joint = kind(jointnet, VOCABULARY, num_extra_outputs=extra, **options)
    loss = RNNTLoss(VOCABULARY, reduction, name, loss)
    if joint.fuse_loss_wer:
        joint.set_loss(loss)
        joint.set_wer(torch.nn.Identity())
    return joint, loss


def batch(frames=(5, 2, 4), tokens=(2, 3, 1)):
    torch.manual_seed(1)
    return {
        "encoder_outputs": torch.randn(len(frames), 6, max(frames) + 1).requires_grad_(),
        "decoder_outputs": torch.randn(len(frames), 5, max(tokens) + 1).requires_grad_(),
        "encoder_lengths": torch.tensor(frames),
        "transcripts": torch.randint(VOCABULARY, (len(frames), max(tokens))),
        "transcript_lengths": torch.tensor(tokens),
    }


def loss_of(joint, loss, inputs):
    """As the model's training step would get it."""
    if joint.fuse_loss_wer:
        return joint(**inputs)[0]
    encoded, decoded, frames, targets, tokens = inputs.values()
    logits = joint(encoder_outputs=encoded, decoder_outputs=decoded)
    return loss(log_probs=logits, targets=targets, input_lengths=frames, target_lengths=tokens)


def outcome(joint, loss, inputs, scale=1.0):
    value = loss_of(joint, loss, inputs)
    leaves = [each for each in (*inputs.values(), *joint.parameters()) if each.requires_grad]
    return [each.detach().double() for each in (value, *torch.autograd.grad(value.sum() * scale, leaves))]


def both(lengths=(), scale=1.0, **options):
    return [outcome(*build(kind, **options), batch(*lengths), scale) for kind in (FusedTransducerJoint, RNNTJoint)]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    rows=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3)), min_size=1, max_size=3),
    loss=st.sampled_from([{}, {"loss_name": "pytorch"}, {"fastemit_lambda": 0.3}, {"clamp": 0.05}, TDT]),
    reduction=st.sampled_from(["mean_batch", "mean", "sum", "mean_volume", None]),
    activation=st.sampled_from(["relu", "sigmoid", "tanh"]),
    masking_prob=st.sampled_from([-1.0, 0.5]),
    log_softmax=st.sampled_from([None, False]),
    fuse_loss_wer=st.booleans(),
    scale=st.sampled_from([1.0, 0.25]),
)
def test_loss_and_gradients_are_stocks(rows, **options):
    assert_same(*both(tuple(zip(*rows, strict=True)), fused_batch_size=2, **options))


@pytest.mark.parametrize("loss", [{}, TDT], ids=["rnnt", "tdt"])
def test_an_empty_transcript_one_frame_and_more_tokens_than_frames_are_as_in_stock(loss):
    assert_same(*both(([3, 1, 2, 1], [0, 1, 4, 0]), loss=loss, reduction=None))


def test_an_impossible_alignment_costs_what_it_does_in_stock():
    ours, stock = both(([2, 5, 3], [4, 1, 3]), loss=TDT | {"durations": [1, 2]}, reduction=None)
    assert stock[0][0] > 990
    assert_same(ours, stock, gradients=1e-3)  # stock's float32 has four decimals left at 1000


def test_fastemit_scales_a_validation_loss_only_where_stock_does():
    with torch.no_grad():
        ours, stock = (
            loss_of(*build(kind, {"fastemit_lambda": 0.5}), batch()) for kind in (FusedTransducerJoint, RNNTJoint)
        )
    assert float(ours) == pytest.approx(float(stock), rel=1e-5)


@pytest.mark.parametrize("log_softmax", [None, False])
def test_temperature_applies_where_stock_applies_it(log_softmax):
    pairs = [build(kind, TDT, log_softmax=log_softmax) for kind in (FusedTransducerJoint, RNNTJoint)]
    for joint, _ in pairs:
        joint.temperature = 2.5
    assert_same(*(outcome(*pair, batch()) for pair in pairs))


@pytest.mark.parametrize("frozen", ["", "joint_net", "enc"])
def test_a_frozen_joint_still_passes_gradients_on(frozen):
    pairs = [build(kind) for kind in (FusedTransducerJoint, RNNTJoint)]
    for joint, _ in pairs:
        joint.get_submodule(frozen).requires_grad_(False)
    assert_same(*(outcome(*pair, batch()) for pair in pairs))


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1.0), (torch.float16, 1024.0)])
def test_under_autocast_it_is_as_close_to_float32_as_stock_is(dtype, scale):
    exact = both(loss=TDT, scale=scale, activation="tanh")[1]
    with torch.autocast("cpu", dtype):
        ours, stock = both(loss=TDT, scale=scale, activation="tanh")
    errors = [sum((a - b).norm() / b.norm() for a, b in zip(each, exact, strict=True)) for each in (ours, stock)]
    assert 0 < errors[0] < 1.5 * errors[1]


def test_a_gradient_scaler_skips_the_step_that_overflows_and_takes_the_next():
    joint, loss = build(FusedTransducerJoint)
    optimizer, before = torch.optim.SGD(joint.parameters(), 0.1), joint.enc.weight.clone()
    scaler, changed = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-16), []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            value = loss_of(joint, loss, batch())
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        changed.append(not torch.equal(joint.enc.weight, before))
    assert changed == [False, True]


def test_dropout_gives_stocks_mean_loss_and_is_off_in_eval_mode():
    inputs = {name: torch.cat([value[:1]] * 400) for name, value in batch((3,), (2,)).items()}
    pairs = [build(kind, {"loss_name": "pytorch"}, None, dropout=0.5) for kind in (FusedTransducerJoint, RNNTJoint)]
    with torch.no_grad():
        ours, stock = (loss_of(*pair, inputs) for pair in pairs)
        assert abs(ours.mean() - stock.mean()) < 4 * stock.std() * (2 / 400) ** 0.5
        assert float(ours.std()) == pytest.approx(float(stock.std()), rel=0.2)
        torch.testing.assert_close(*(loss_of(joint.eval(), loss, inputs) for joint, loss in pairs))


@pytest.mark.parametrize(("fuse_loss_wer", "sub_batches"), [(True, [0, 0, 1]), (False, [0, 0, 0])])
def test_omega_is_drawn_once_for_each_of_stocks_sub_batches(fuse_loss_wer, sub_batches):
    def losses(omega):
        loss = TDT | {"loss_name": "tdt", "omega": omega}
        return loss_of(
            *build(FusedTransducerJoint, loss, None, fuse_loss_wer=fuse_loss_wer, fused_batch_size=2), batch()
        )

    either = [losses(0.0), losses(1.0)]
    random.seed(1)
    draws = [random.uniform(0, 1) for _ in range(sub_batches[-1] + 2)]
    random.seed(1)
    assert losses(0.5).tolist() == [either[draws[part] < 0.5][row].item() for row, part in enumerate(sub_batches)]
    assert random.uniform(0, 1) == draws[-1]


@pytest.mark.parametrize("fuse_loss_wer", [False, True])
@pytest.mark.parametrize("reason", ["MultiblankRNNTLossPytorch", "adapters", "hook"])
def test_what_it_cannot_fuse_runs_stocks_code_and_the_log_says_so_once(reason, fuse_loss_wer):
    loss = {"loss_name": "multiblank_rnnt_pytorch", "big_blank_durations": [2]} if "Loss" in reason else {}
    pairs = [
        build(kind, loss, fuse_loss_wer=fuse_loss_wer, fused_batch_size=2) for kind in (FusedTransducerJoint, RNNTJoint)
    ]
    for joint, _ in pairs:
        if reason == "adapters":
            torch.manual_seed(0)
            joint.add_adapter("extra", OmegaConf.structured(LinearAdapterConfig(in_features=12, dim=3)))
        elif reason == "hook":
            joint.joint_net[-1].register_forward_hook(lambda module, inputs, output: output * 2)
    with nemo_log() as lines:
        ours, stock, _ = (loss_of(*pair, batch()) for pair in (*pairs, pairs[0]))
    assert ours == stock
    assert [reason in line for line in lines if "stock's code" in line] == [True]


def test_a_subclass_with_logits_of_its_own_is_not_fused():
    class Sharper(FusedTransducerJoint):
        def joint_after_projection(self, f, g):
            return super().joint_after_projection(2 * f, g)

    joint, loss = build(Sharper)
    inputs = batch()
    logits = joint(encoder_outputs=inputs["encoder_outputs"], decoder_outputs=inputs["decoder_outputs"])
    lengths = {"input_lengths": inputs["encoder_lengths"], "target_lengths": inputs["transcript_lengths"]}
    assert loss_of(joint, loss, inputs) == loss(log_probs=logits, targets=inputs["transcripts"], **lengths)


def test_a_nemo_with_an_unknown_argument_runs_stocks_code(monkeypatch):
    built = RNNTJoint.__init__

    def newer(self, jointnet, num_classes, *, sharpness=1, **others):
        built(self, jointnet, num_classes, **others)
        self.sharpness = sharpness

    monkeypatch.setattr(RNNTJoint, "__init__", newer)
    joint, loss = build(FusedTransducerJoint, sharpness=3)
    with nemo_log() as lines:
        assert loss_of(joint, loss, batch()) == loss_of(*build(RNNTJoint), batch())
    assert joint.sharpness == 3 and "sharpness" in "".join(lines)


@pytest.mark.parametrize("fuse_loss_wer", [False, True])
def test_a_caller_without_transcripts_gets_stocks_logits(fuse_loss_wer):
    inputs = {name: value for name, value in batch().items() if name.endswith("outputs")}
    ours = build(FusedTransducerJoint, fuse_loss_wer=fuse_loss_wer, fused_batch_size=2)[0]
    assert torch.equal(ours(**inputs), build(RNNTJoint)[0](**inputs))


def test_it_survives_pickling_copying_and_compiling():
    joint, loss = build(FusedTransducerJoint, {"loss_name": "pytorch"})
    expected = outcome(*build(RNNTJoint, {"loss_name": "pytorch"}), batch())
    for twin in (pickle.loads(pickle.dumps(joint)), copy.deepcopy(joint), torch.compile(joint, backend="eager")):
        assert_same(outcome(twin, loss, batch()), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gradient_tolerance": -1}, "from 0 to 1"),
        ({"gradient_tolerance": "1e-7"}, "without quotes"),
        ({"backend": "cuda"}, "backend='cuda' is unknown"),
        ({"gradient_tolerence": 0}, "did you mean 'gradient_tolerance'"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        build(FusedTransducerJoint, **options)


def verdict(joint, loss):
    """What the switch would say of it."""
    FusedTransducerJoint.take_over(joint)
    return joint.guard.unsupported_reason(joint, loss) or joint.guard.mismatch(torch.device("cpu"), backward=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "loss", [{"fastemit_lambda": 0.1, "clamp": 0.1}, {"loss_name": "tdt", "durations": [2, 4], "omega": 1}]
)
def test_the_check_passes_in_inference_mode_and_touches_nothing(dtype, loss):
    stock, loss = build(RNNTJoint, loss, dropout=0.3, masking_prob=0.5)
    stock.to(dtype).enc.requires_grad_(False)
    states = torch.get_rng_state(), random.getstate()
    with torch.inference_mode():
        assert verdict(stock, loss) is None
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert all(module.training for module in stock.modules()) and stock.loss is None
    assert all(each.grad is None and each.dtype == dtype for each in stock.parameters())
    assert not stock.enc.weight.requires_grad


def test_tf32_refuses_no_sound_joint():
    sizes = {"encoder_hidden": 64, "pred_hidden": 64, "joint_hidden": 128, "activation": "relu"}
    torch.manual_seed(0)
    with Tf32():
        assert {verdict(RNNTJoint(sizes, VOCABULARY), RNNTLoss(VOCABULARY)) for _ in range(10)} == {None}


@pytest.mark.parametrize(("rounding", "factor"), [(nullcontext, 1.02), (Tf32, 1.1)])
def test_the_check_notices_a_wrong_gradient(monkeypatch, rounding, factor):
    gradients = reference.Lattice.gradients
    monkeypatch.setattr(reference.Lattice, "gradients", lambda self: [each * factor for each in gradients(self)])
    with rounding():
        assert "gradient" in verdict(*build(RNNTJoint))


@pytest.mark.parametrize("loss", [{"loss_name": "pytorch"}, TDT], ids=["rnnt", "tdt"])
def test_a_second_derivative_is_stocks(loss):
    def penalty_gradients(joint, loss):
        value = loss_of(joint, loss, inputs := batch())
        (slope,) = torch.autograd.grad(value, inputs["encoder_outputs"], create_graph=True)
        return [value.detach(), *torch.autograd.grad(value + 50 * slope.square().sum(), list(joint.parameters()))]

    with nemo_log() as lines:
        assert_same(*(penalty_gradients(*build(kind, loss)) for kind in (FusedTransducerJoint, RNNTJoint)))
    assert sum("second derivative" in line for line in lines) == 1


def test_a_backward_pass_inside_autocast_is_no_further_from_float32_than_stocks():
    def gradients(kind, is_cast):
        joint, loss = build(kind, activation="tanh")
        value = loss_of(joint, loss, batch())
        with torch.autocast("cpu", torch.bfloat16, enabled=is_cast):
            return torch.cat([each.flatten() for each in torch.autograd.grad(value, list(joint.parameters()))])

    exact = gradients(RNNTJoint, False)
    ours, stock = ((gradients(kind, True) - exact).norm() for kind in (FusedTransducerJoint, RNNTJoint))
    assert ours <= 1.5 * stock + 1e-5 * exact.norm()


def test_a_backward_hook_is_called():
    (joint, loss), calls = build(FusedTransducerJoint), []
    joint.joint_net[-1].register_full_backward_hook(lambda *_: calls.append(1))
    loss_of(joint, loss, batch()).backward()
    assert calls
