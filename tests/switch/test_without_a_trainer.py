"""A model is swapped when it is first called, and padded frames stay stock's for whatever reads them."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from nemo.collections.asr.models import EncDecCTCModel
from nemo.utils import logging
from torch.utils.checkpoint import checkpoint

from nemo_ext import Accelerate
from nemo_ext.asr.encoder.padded_frames import PaddedLayout
from nemo_ext.switch.guard import Guard
from tests.support.logs import nemo_log
from tests.support.tiny_asr import build_model
from tests.switch.jobs import (
    MASKS,
    as_if_built_by,
    batch_of,
    fit,
    model_of,
    on_stock_and_switched,
    our_modules,
    packed_passes,
    the_variable,
    train_by_hand,
    turned_on,
)


def ctc_loss(model, scores, frames, batch):
    return model.loss(log_probs=scores, targets=batch[2], input_lengths=frames, target_lengths=batch[3])


def plain_loop(loss_of, steps=3):
    def script():
        model, losses = build_model("ctc", spec_augment=MASKS).train(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with packed_passes() as passes:
            for step in range(steps):
                torch.manual_seed(step)
                batch = batch_of(step)
                scores, frames, _ = model(input_signal=batch[0], input_signal_length=batch[1])
                optimizer.zero_grad()
                (loss := loss_of(model, scores, frames, batch)).backward()
                optimizer.step()
                losses.append(loss.item())
        return losses, len(passes)

    return script


def test_a_plain_loop_gets_the_table_and_our_modules():
    (expected, _), (losses, passes), log = on_stock_and_switched(plain_loop(ctc_loss))
    assert turned_on(log) == {"front_end", "spec_augment", "encoder"}
    assert losses == pytest.approx(expected, rel=1e-4) and passes == 3


def test_a_detached_probe_and_a_loss_that_starts_reading_in_mid_run_see_stocks_padded_frames():
    probes = []

    def loss_of(model, scores, frames, batch):
        probes.append(scores.detach().mean(1))
        return ctc_loss(model, scores, frames, batch) + (len(probes) % 3 == 0) * scores.square().mean()

    (expected, _), (losses, passes), _ = on_stock_and_switched(plain_loop(loss_of))
    torch.testing.assert_close(probes[3:], probes[:3], atol=1e-3, rtol=0)
    assert losses == pytest.approx(expected, rel=1e-4) and passes == 3


@pytest.mark.parametrize("family", ["ctc", "rnnt", "hybrid"])
def test_nemos_own_training_step_computes_no_padded_frames(monkeypatch, family):
    with the_variable(), packed_passes() as passes:
        train_by_hand(model := build_model(family), 1)
        monkeypatch.delattr(PaddedLayout, "extending")
        train_by_hand(model, 1)
    assert len(passes) == 2


@pytest.mark.parametrize("first", [9601, 12000, -400])
def test_a_length_outside_the_audio_gives_stocks_result(first):
    def script():
        model, (audio, lengths, *_) = build_model("ctc", spec_augment=MASKS | {"time_masks": 2}).train(), batch_of()
        lengths[0] = first
        return model(input_signal=audio, input_signal_length=lengths)[:2]

    expected, actual, _ = on_stock_and_switched(script)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0, equal_nan=True)


def test_a_script_that_pools_a_padded_batch_without_gradients_gets_stocks_embeddings():
    @torch.no_grad()
    def script():
        audio, lengths, *_ = batch_of()
        return build_model("rnnt").eval()(input_signal=audio, input_signal_length=lengths)[0].mean(2)

    expected, actual, log = on_stock_and_switched(script)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert "encoder" in turned_on(log) and "stock's code" not in log


def test_a_plain_loop_may_checkpoint_the_whole_model():
    def script():
        model, losses = build_model("ctc").train(), []
        with packed_passes() as passes:
            for batch in map(batch_of, range(3)):
                inputs = {"input_signal": batch[0], "input_signal_length": batch[1]}
                scores, frames, _ = checkpoint(model, **inputs, use_reentrant=False)
                (loss := ctc_loss(model, scores, frames, batch)).backward()
                losses += [loss.item(), model.encoder.pre_encode.out.weight.grad.norm().item()]
        return losses, len(passes)

    (expected, _), (losses, passes), _ = on_stock_and_switched(script)
    assert losses == pytest.approx(expected, rel=1e-3) and passes


def test_a_torch_layer_in_a_stock_head_may_mix_frames():
    def script():
        model = build_model("ctc")
        model.decoder.decoder_layers.insert(0, torch.nn.InstanceNorm1d(16))
        return train_by_hand(model, 3)

    expected, losses, log = on_stock_and_switched(script)
    assert losses == pytest.approx(expected, rel=1e-4) and "stock's code" not in log


def test_a_plain_function_in_the_place_of_the_loss_sees_stocks_padded_frames():
    def script():
        model = build_model("ctc")
        del model.loss
        model.loss = lambda log_probs, **_: log_probs.square().mean()
        return train_by_hand(model)

    expected, losses, _ = on_stock_and_switched(script)
    assert losses == pytest.approx(expected, rel=1e-5)


def test_threads_that_all_make_a_first_call_get_stocks_transcripts():
    def script():
        model, (audio, lengths, *_) = build_model("ctc").eval(), batch_of()

        @torch.no_grad()
        def score(_):
            return model(input_signal=audio, input_signal_length=lengths)[0][0, :5]

        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(score, range(8)))

    expected, actual, log = on_stock_and_switched(script)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert turned_on(log) == {"front_end", "encoder"}


def test_a_hook_that_is_there_only_for_the_first_call_costs_only_that_call():
    model = build_model("ctc")
    with the_variable(), packed_passes() as passes:
        with model.encoder.layers[0].register_forward_hook(lambda *_: None):
            train_by_hand(model, 1)
        train_by_hand(model, 2)
    assert len(passes) == 2


def test_data_parallels_copies_are_not_swapped():
    model, (audio, lengths, *_) = build_model("ctc").eval(), batch_of()
    for module in model.modules():
        module._is_replica = True
    with the_variable():
        model(input_signal=audio, input_signal_length=lengths)
    assert our_modules(model) == set()


def test_a_plain_loops_teacher_keeps_its_padded_frames():
    teacher = []

    def distil(model, scores, frames, batch):
        if model not in teacher:
            teacher[:] = model, build_model("ctc").eval()
        with torch.no_grad():
            targets, *_ = teacher[1](input_signal=batch[0], input_signal_length=batch[1])
        return ctc_loss(model, scores, frames, batch) + 100 * targets.var()

    (expected, _), (losses, _), _ = on_stock_and_switched(plain_loop(distil))
    assert losses == pytest.approx(expected, rel=1e-4)


class Distilling(EncDecCTCModel):
    def training_step(self, batch, batch_idx):
        scores, *_ = self.forward(input_signal=batch[0], input_signal_length=batch[1])
        with torch.no_grad():
            targets, *_ = self.teachers[0](input_signal=batch[0].square(), input_signal_length=batch[1])
        return {"loss": torch.nn.functional.kl_div(scores, targets, log_target=True, reduction="batchmean")}


@pytest.mark.parametrize("has_trainer", [True, False])
def test_a_step_of_the_users_own_gets_stocks_losses(corpus, has_trainer):
    def script():
        model = as_if_built_by(Distilling, model_of("ctc", corpus))
        model.teachers = [build_model("ctc").eval()]
        return fit(model)[0] if has_trainer else train_by_hand(model, 3)

    expected, losses, log = on_stock_and_switched(script)
    assert losses == pytest.approx(expected, rel=1e-4) and "stock's code" not in log


def test_a_hook_on_the_head_sees_stocks_padded_frames(corpus):
    seen = []
    for callbacks in ([], [Accelerate()]):
        model = model_of("ctc", corpus)
        model.decoder.register_forward_hook(lambda module, inputs, output: seen.append(output.detach()))
        fit(model, *callbacks, max_steps=1)
    torch.testing.assert_close(*seen, atol=1e-3, rtol=0)


def test_a_larger_batch_fits_under_a_cap_on_memory():
    """OOMptimizer's search, with the bytes kept for backward in the place of a GPU's memory."""

    def script():
        train_by_hand(model := build_model("fused", loss={"loss_name": "pytorch"}), 1)
        model.log_dict = lambda *_: None
        for rows in range(1, 30):
            kept = {}

            def keep(tensor, kept=kept):
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
                return tensor

            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                model.training_step([each[:1].repeat_interleave(rows, 0) for each in batch_of()], 0)
            if sum(kept.values()) > 200_000:
                return rows - 1
        return rows

    stock, ours, log = on_stock_and_switched(script)
    assert 0 < stock <= ours / 1.5 and turned_on(log) == {"front_end", "encoder", "joint"}


def test_one_short_file_compares_and_compiles_nothing(monkeypatch):
    model, audio = build_model("tdt"), list(batch_of()[0])
    expected = [each.text for each in model.transcribe(audio, verbose=False)]
    with the_variable(), packed_passes() as passes:
        with monkeypatch.context() as patch:
            patch.delattr(Guard, "mismatch")
            assert model.transcribe(audio[:1], verbose=False)[0].text == expected[0]
        assert our_modules(model) == {"front_end", "encoder"} and not passes
        monkeypatch.delattr(torch.autograd, "grad")  # Inference checks the forward pass alone.
        assert [each.text for each in model.transcribe(audio, verbose=False)] == expected and len(passes) == 1


def test_the_table_is_logged_though_the_script_silences_nemo():
    with the_variable(), nemo_log() as lines, logging.temp_verbosity(logging.CRITICAL):
        train_by_hand(build_model("ctc"), 1)
    assert turned_on("\n".join(lines)) == {"front_end", "encoder"}


def test_a_copy_and_a_new_joint_are_swapped_at_their_own_first_call():
    with the_variable():
        model = build_model("rnnt")
        model.transcribe(list(batch_of()[0]), verbose=False)
        twin = copy.deepcopy(as_if_built_by(type(model), model))
        assert our_modules(twin) == set()
        train_by_hand(twin, 1)
        twin.change_vocabulary([" ", "a", "b"])
        train_by_hand(twin, 1)
    assert our_modules(twin) == {"front_end", "encoder", "joint"}
