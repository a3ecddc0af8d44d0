import importlib
import itertools

import lightning.pytorch as pl
import pytest
import torch
from nemo.collections.asr.models import ASRModel
from nemo.collections.asr.modules import ConformerEncoder

import nemo_ext
from nemo_ext import Accelerate, ExactEvaluation, FastFrontEnd, LengthBucketing, Prefetch, SpecAugmentSchedule
from nemo_ext.asr.encoder import packed_pass
from nemo_ext.errors import InputError
from nemo_ext.ops import log_mel, masks, transducer
from tests.support.logs import nemo_log
from tests.support.ranks import on_ranks
from tests.support.small_model import Losses
from tests.support.tiny_asr import LABELS, WIDTH, data, make_trainer
from tests.switch.jobs import fit, model_of, our_modules, packed_passes, turned_on, verdicts

CTC_MODULES = {"front_end", "spec_augment", "encoder"}
BATCH_NORM = {"encoder": {"conv_norm_type": "batch_norm"}}
LSTM_HEAD = {
    "_target_": "nemo.collections.asr.modules.LSTMDecoder",
    "feat_in": WIDTH,
    "num_classes": len(LABELS),
    "lstm_hidden_size": 8,
    "bidirectional": True,
}


@pytest.mark.parametrize("family", ["ctc", "rnnt", pytest.param("hybrid", marks=pytest.mark.slow)])
def test_the_variable_trains_stocks_model_with_our_modules(corpus, monkeypatch, family):
    loss = {} if family == "ctc" else {"loss": {"loss_name": "default"}}
    stock = model_of(family, corpus, **BATCH_NORM, **loss)
    expected, _ = fit(stock)
    monkeypatch.setenv("NEMO_EXT", "1")
    ours = model_of(family, corpus, **BATCH_NORM, **loss)
    losses, log = fit(ours)
    assert turned_on(log) == our_modules(ours) == CTC_MODULES | ({"joint"} if loss else set())
    assert losses == pytest.approx(expected, rel=1e-4) and "never called" not in log and "stock's code" not in log
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), atol=1e-4, rtol=1e-3)


def test_the_check_leaves_weights_statistics_gradients_and_generators_alone(corpus):
    states = []

    def note(trainer, model):
        assert all(weight.grad is None for weight in model.parameters())
        states.append((model.state_dict(), torch.get_rng_state(), [part.training for part in model.encoder.modules()]))
        raise StopIteration

    for callbacks in ([], [Accelerate(encoder=True, joint=True)]):
        model = model_of("hybrid", corpus, **BATCH_NORM, loss={"loss_name": "default"})
        with pytest.raises(StopIteration):
            fit(model, *callbacks, pl.callbacks.LambdaCallback(on_fit_start=note))
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.slow
def test_what_a_run_saves_is_stocks_and_resumes_either_way(corpus, tmp_path):
    model = model_of("tdt", corpus)
    _, log = fit(model, Accelerate())
    assert "joint" in turned_on(log)
    model.trainer.save_checkpoint(tmp_path / "run.ckpt")
    model.change_vocabulary([" ", "a", "b"])
    model.cfg.labels = [" ", "a", "b"]  # which stock leaves as it was
    model.save_to(tmp_path / "run.nemo")
    for name in ("run.ckpt", "run.nemo"):
        content = (tmp_path / name).read_bytes()
        assert b"nemo_ext." not in content and b"collections.ext" not in content
    assert our_modules(ASRModel.restore_from(tmp_path / "run.nemo")) == set()

    fit(model := model_of("ctc", corpus), Accelerate(), max_steps=-1)
    model.trainer.save_checkpoint(tmp_path / "ctc.ckpt")
    resumed = [
        fit(model_of("ctc", corpus), *callbacks, checkpoint=tmp_path / "ctc.ckpt", max_steps=-1, max_epochs=2)[0]
        for callbacks in ([], [Accelerate()])
    ]
    assert len(resumed[0]) == 6 and resumed[1] == pytest.approx(resumed[0], rel=1e-4)


def test_an_lstm_head_in_nemos_step_trains_packed_to_stocks_losses(corpus):
    def losses(*callbacks):
        model = model_of("ctc", corpus)
        model.decoder = model.from_config_dict(LSTM_HEAD)
        return fit(model, *callbacks)[0]

    with packed_passes() as passes:
        assert losses(Accelerate()) == pytest.approx(losses(), rel=1e-5) and len(passes) == 3


def test_an_encoder_that_does_not_fit_is_skipped_unless_named(corpus):
    model, reason = model_of("ctc", corpus), "layers.0 has a hook"
    model.encoder.layers[0].register_forward_hook(lambda *_: None)
    _, log = fit(model, Accelerate(), max_steps=1)
    assert reason in verdicts(log)["encoder"] and type(model.encoder) is ConformerEncoder
    with pytest.raises(InputError, match=f"encoder was asked for by name.*{reason}"):
        fit(model, Accelerate(encoder=True))


def test_a_module_that_differs_from_stocks_is_not_used(corpus, monkeypatch):
    fused = nemo_ext.FusedMelPreprocessor.fused_features

    def shifted(*inputs):
        features, lengths = fused(*inputs)
        return features + 0.1, lengths

    monkeypatch.setattr(nemo_ext.FusedMelPreprocessor, "fused_features", shifted)
    _, log = fit(model := model_of("ctc", corpus), Accelerate(), max_steps=1)
    assert "keeps stock's model.preprocessor" in log and our_modules(model) == CTC_MODULES - {"front_end"}


@pytest.mark.parametrize(("feature", "op"), [("front_end", log_mel), ("spec_augment", masks), ("joint", transducer)])
def test_stocks_module_stays_where_the_kernels_do_not_compile(corpus, monkeypatch, feature, op):
    monkeypatch.setattr(op.KERNEL_SET, "_choices", {})
    monkeypatch.setattr(op.KERNEL_SET, "_failures", {})
    monkeypatch.setattr(op.KERNEL_SET, "_load", lambda backend: importlib.import_module("a_compiler_that_is_missing"))
    with pytest.warns(UserWarning, match="falls back"):
        _, log = fit(model := model_of("rnnt", corpus), Accelerate(), max_steps=1)
    assert "a_compiler_that_is_missing" in verdicts(log)[feature] and feature not in our_modules(model)


def test_a_check_without_memory_says_so(corpus, monkeypatch):
    def allocate(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(packed_pass, "encode", allocate)
    assert "memory ran out" in verdicts(fit(model_of("ctc", corpus), Accelerate(), max_steps=1)[1])["encoder"]


def test_options_reach_their_features_and_leave_the_config_alone(corpus, monkeypatch):
    monkeypatch.setenv("NEMO_EXT", "encoder.recompute=true,spec_augment.time_warp=2,bucketing.seed=3")
    model = model_of("ctc", corpus)
    config = str(model.cfg.encoder), str(model.cfg.spec_augment)
    _, log = fit(model, Accelerate(encoder={"recompute": False, "backend": "torch"}), max_steps=1)
    assert (model.encoder.recompute, model.encoder.backend) == (True, "torch") and "recompute=True" in log
    assert model.spec_augmentation.sampler.settings.time_warp == 2
    assert [each.seed for each in model.trainer.callbacks if isinstance(each, LengthBucketing)] == [3]
    assert (str(model.cfg.encoder), str(model.cfg.spec_augment)) == config


def test_a_feature_that_is_turned_off_later_goes_back_to_stock(corpus):
    model = model_of("ctc", corpus)
    encoder, attributes = model.encoder, set(vars(model.encoder))
    fit(model, Accelerate(), max_steps=1)
    assert model.encoder is encoder and isinstance(encoder, nemo_ext.PackedConformerEncoder)
    fit(model, Accelerate(encoder=False), max_steps=1)
    assert (
        model.encoder is encoder
        and type(encoder) is ConformerEncoder
        and set(vars(encoder)) == attributes | {"model_guid"}
    )


def test_the_table_says_when_a_saved_file_will_need_the_package(corpus):
    fixed = {"normalize": {"fixed_mean": [-8.0] * WIDTH, "fixed_std": [2.0] * WIDTH}}
    assert "will need nemo_ext" in fit(model_of("ctc", corpus, preprocessor=fixed), Accelerate(), max_steps=1)[1]


def test_a_model_that_is_not_nemos_trains_with_every_module_skipped():
    from lightning.pytorch.demos.boring_classes import BoringModel

    trainer = make_trainer(1, [Accelerate()], max_steps=1)
    with nemo_log() as lines:
        trainer.fit(BoringModel())
    assert trainer.global_step == 1 and turned_on("\n".join(lines)) <= {"prefetch"}


def test_it_combines_with_the_recipes_targets_and_callbacks(corpus, monkeypatch):
    monkeypatch.setenv("NEMO_EXT", "-encoder,+bucketing")
    model = model_of("ctc", corpus, preprocessor={"_target_": "nemo.collections.ext.FusedMelPreprocessor"})
    _, log = fit(model, SpecAugmentSchedule([0], [1]), Prefetch(depth=5), Accelerate(encoder=True))
    assert turned_on(log) == {"front_end", "spec_augment", "prefetch", "bucketing"}
    assert [each.depth for each in model.trainer.callbacks if isinstance(each, Prefetch)] == [5]
    assert "24 utterances in 6 steps" in log


def test_fast_front_ends_options_hold_under_the_switch(corpus):
    fit(model := model_of("ctc", corpus), Accelerate(), FastFrontEnd(spec_augment={"time_warp": 2}), max_steps=1)
    assert model.spec_augmentation.sampler.settings.time_warp == 2


def test_what_changes_the_numbers_is_on_only_by_name_and_lasts_for_later_runs(corpus):
    for named in (False, True):
        model = model_of("ctc", corpus, validation_ds=data(corpus, 5))
        fit(model, Accelerate(exact_evaluation=named or None, bucketing=named or None), limit_val_batches=1.0)
        (metrics,) = model.trainer.validate(model, verbose=False)
        kinds = [type(each) for each in model.trainer.callbacks]
        assert kinds.count(ExactEvaluation) == kinds.count(LengthBucketing) == named
    model.setup_validation_data(data(corpus, 1))
    (one_by_one,) = make_trainer().validate(model, verbose=False)
    assert metrics["val_loss"] == pytest.approx(one_by_one["val_loss"], rel=1e-5)


def test_bucketing_by_name_is_refused_for_lhotse(corpus):
    with pytest.raises(InputError, match="bucketing was asked for by name"):
        fit(model_of("ctc", corpus, loader={"use_lhotse": True}), Accelerate(bucketing=True))


def test_a_model_validated_first_can_still_train(corpus):
    model = model_of("ctc", corpus, validation_ds=data(corpus, 8))
    make_trainer(1, [Accelerate()]).validate(model, verbose=False)
    assert our_modules(model) == {"front_end", "encoder"}
    assert not any(tensor.is_inference() for tensor in (*model.parameters(), *model.buffers()))
    assert turned_on(fit(model, Accelerate(), max_steps=1)[1]) == CTC_MODULES


def test_a_module_that_the_step_never_calls_is_named(corpus):
    model = model_of("ctc", corpus)
    model.spec_augment = nemo_ext.FastSpecAugment(1, 1)  # as the fine-tuning script sets it
    assert "never called model.spec_augment," in fit(model, Accelerate(), max_steps=1)[1]


def fit_with_a_hook(world_size, corpus, cases):
    """The losses of each case: whether the switch is on, the rank that has the hook, and the step that adds it."""
    results = []
    for is_on, rank, step in cases:

        def add_hook(trainer, model, *_, rank=rank, step=step):
            if trainer.global_rank == rank and (trainer.global_step if _ else None) == step:
                model.encoder.layers[0].register_forward_hook(lambda module, inputs, output: 1.5 * output)

        hook = pl.callbacks.LambdaCallback(on_train_batch_start=add_hook)
        callbacks = [*[Accelerate()][:is_on], hook, losses := Losses()]
        trainer = make_trainer(world_size, callbacks, max_steps=3, limit_val_batches=0)
        add_hook(trainer, model := model_of("ctc", corpus, trainer, **BATCH_NORM))
        with packed_passes() as passes:
            trainer.fit(model)
        results.append((losses.values, len(passes)))
    return results


@pytest.mark.slow
def test_two_ranks_with_a_hook_on_either_end_with_stocks_losses(corpus):
    cases = list(itertools.product((0, 1), (None, 1)))
    runs = on_ranks(2, fit_with_a_hook, corpus, [(is_on, *case) for case in cases for is_on in (False, True)])
    for rank, results in enumerate(runs):
        for case, (expected, _), (losses, passes) in zip(cases, results[::2], results[1::2], strict=True):
            assert len(losses) == 3 and losses == pytest.approx(expected, rel=1e-4)
            assert passes == ((case[1] or 0) if case[0] == rank else 3)
