"""Where the codec and the validation models are at each moment of a real run."""

import os
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from nemo.collections.tts.models import EasyMagpieTTSModelOnlinePO
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nemo_ext import OffloadAuxiliaryModels
from nemo_ext import OffloadedEasyMagpieTTSModel as Ours
from nemo_ext.errors import InputError
from tests.support.logs import nemo_log
from tests.support.simulated_device_or_cuda import on_second_device
from tests.support.tiny_emtts import (
    CONVERTER,
    MULTI_TURN,
    Stock,
    build_model,
    loader,
    make_batch,
    make_trainer,
    with_user_turns,
)
from tests.support.tiny_emtts_on_device import Witness, auxiliary_models, on_device, trainer_on

NOTHING, CODEC, VALIDATION_MODELS = set(), {"codec"}, {"asr", "speaker"}
pytestmark = pytest.mark.slow


def cached():
    return make_batch()


def raw():
    return make_batch(raw=("audio",))


class Epochs:
    """A loader with other batches in each epoch."""

    def __init__(self, trainer, epochs):
        self.trainer, self.epochs = trainer, epochs

    def __len__(self):
        return len(self.epochs[0])

    def __iter__(self):
        return iter(self.epochs[self.trainer.current_epoch])


def watch(model, device, folder, *epochs, validate=False, callbacks=(), **options):
    witness = Witness()
    trainer = trainer_on(device, folder, callbacks=[witness, *callbacks], max_epochs=len(epochs), **options)
    trainer.fit(model, Epochs(trainer, epochs), loader([cached()]) if validate else None)
    return witness


def with_validation_models(kind=Ours, **options):
    return build_model(kind, run_val_inference=True, generated_steps=4, **options)


@on_second_device
def test_validation_models_are_on_the_device_only_during_validation(device, tmp_path):
    witness = watch(
        with_validation_models(), device, tmp_path, [cached()], [cached()], validate=True, num_sanity_val_steps=1
    )
    assert witness.training == [NOTHING] * 2
    assert witness.validation == [CODEC | VALIDATION_MODELS] * 3


@on_second_device
def test_validation_models_come_for_a_test_run_too(device, tmp_path):
    class Tested(Ours):
        def test_step(self, batch, batch_idx):
            self.validation_step(batch, batch_idx)

        def on_test_end(self):
            self.left_on_device = on_device(self)

    model, witness = with_validation_models(Tested), Witness()
    trainer_on(device, tmp_path, callbacks=[witness]).test(model, loader([cached()]), verbose=False)
    assert witness.validation == [CODEC | VALIDATION_MODELS]
    assert model.left_on_device == NOTHING


@on_second_device
def test_a_codec_that_only_validation_fetched_leaves_when_it_ends(device, tmp_path):
    class Watched(Ours):
        def on_validation_end(self):
            self.left_on_device = on_device(self)

    # Even without `run_val_inference`, validation decodes examples to log.
    model = build_model(Watched)
    assert watch(model, device, tmp_path, [cached()], validate=True).validation == [CODEC]
    assert model.left_on_device == NOTHING


@on_second_device
def test_codec_stays_for_the_epoch_through_validation_and_leaves_at_the_next_first_batch(device, tmp_path):
    epochs = [cached(), raw(), cached(), cached()], [cached()] * 4
    witness = watch(build_model(Ours), device, tmp_path, *epochs, validate=True, val_check_interval=2)
    assert witness.training == [NOTHING, CODEC, CODEC, CODEC] + [NOTHING] * 4
    assert witness.codec_arrivals == [1, 6, 8]  # The raw batch, then only the second epoch's validations.


@on_second_device
def test_codec_does_not_move_between_epochs_when_the_next_first_batch_needs_it(device, tmp_path):
    context_only = make_batch(raw=("context_audio",))
    witness = watch(build_model(Ours), device, tmp_path, [raw(), cached()], [context_only, cached()], validate=True)
    assert witness.training == [CODEC] * 4
    assert witness.codec_arrivals == [0]


@on_second_device
def test_codec_arrives_once_at_the_first_user_turn_and_never_runs_on_the_host(device, tmp_path):
    no_turn = [cached(), {**cached(), "user_audio_turn_splitted": None}]
    no_turn.append({**cached(), "user_audio_turn_splitted": torch.zeros(0, 0)})
    epoch = [*no_turn, with_user_turns(cached()), cached(), with_user_turns(cached())]
    witness = watch(build_model(Ours, **MULTI_TURN), device, tmp_path, epoch)
    assert witness.training == [NOTHING] * 3 + [CODEC] * 3
    assert witness.codec_arrivals == [3]
    assert witness.codec_runs == [(3, device, device), (5, device, device)]


@on_second_device
def test_a_user_turn_at_an_epochs_first_batch_keeps_the_codec_in_place(device, tmp_path):
    epoch = [with_user_turns(cached())]
    assert watch(build_model(Ours, **MULTI_TURN), device, tmp_path, epoch, epoch).codec_arrivals == [0]


@on_second_device
def test_user_turns_fetch_nothing_for_a_model_that_does_not_listen(device, tmp_path):
    model = build_model(Ours, use_multiturn_dataset=True)
    assert watch(model, device, tmp_path, [with_user_turns(cached())]).training == [NOTHING]


@on_second_device
def test_a_use_that_no_batch_announced_still_finds_the_codec_on_the_device(device, tmp_path):
    class DecodesDirectly(Stock):
        def training_step(self, batch, batch_idx):
            if batch_idx == 1:
                self._codec_model.decode(tokens=batch["audio_codes"], tokens_len=batch["audio_codes_lens"])
            return super().training_step(batch, batch_idx)

    model = build_model(DecodesDirectly)
    witness = watch(model, device, tmp_path, [cached()] * 3, callbacks=[OffloadAuxiliaryModels()])
    assert witness.training == [NOTHING, CODEC, CODEC]
    assert witness.codec_runs == [(1, device, device)]


@on_second_device
def test_a_converter_trains_on_cached_codes_without_the_codec(device, tmp_path):
    witness = watch(build_model(Ours, **CONVERTER), device, tmp_path, [cached()], [cached()], validate=True)
    assert witness.training == [NOTHING] * 2


@on_second_device
def test_a_codec_that_was_built_on_the_device_leaves_before_the_first_step(device, tmp_path):
    assert watch(build_model(Ours).to(device), device, tmp_path, [cached()]).training == [NOTHING]


@pytest.mark.parametrize(("switch", "stays"), [("codec", CODEC), ("validation_models", VALIDATION_MODELS)])
@on_second_device
def test_each_part_has_its_own_switch(device, tmp_path, switch, stays):
    for model, callbacks in (
        (with_validation_models(offload={switch: False}), []),
        (with_validation_models(Stock, offload={switch: False}), [OffloadAuxiliaryModels()]),
        (with_validation_models(Stock), [OffloadAuxiliaryModels(**{switch: False})]),
    ):
        assert watch(model, device, tmp_path, [cached()], callbacks=callbacks).training == [stays]


@on_second_device
def test_the_environment_variable_offloads_a_stock_model(device, tmp_path):
    listing = tmp_path / "callbacks.yaml"
    listing.write_text("- _target_: nemo.collections.ext.OffloadAuxiliaryModels\n")
    with mock.patch.dict(os.environ, NEMO_EXT_CALLBACKS=str(listing)):
        witness = watch(with_validation_models(Stock), device, tmp_path, [cached(), raw()], validate=True)
    assert witness.training == [NOTHING, CODEC]
    assert witness.validation == [CODEC | VALIDATION_MODELS]


@on_second_device
def test_the_subclass_and_two_callbacks_do_the_work_once(device, tmp_path):
    callbacks = [OffloadAuxiliaryModels(), OffloadAuxiliaryModels()]
    with nemo_log() as lines:
        witness = watch(with_validation_models(), device, tmp_path, [cached()], validate=True, callbacks=callbacks)
    assert (witness.training, witness.validation) == ([NOTHING], [CODEC | VALIDATION_MODELS])
    assert sum(line.startswith("Offloading") for line in lines) == 1


@on_second_device
def test_each_epoch_logs_the_memory_freed_and_the_moves(device, tmp_path):
    with nemo_log() as lines:
        watch(with_validation_models(), device, tmp_path, [cached()], [raw()], validate=True)
    first, second = (line for line in lines if line.startswith("Offloading"))
    assert "epoch 0" in first and "freed (the codec, the ASR model, the speaker model); 3 uploads" in first
    assert "epoch 1" in second and "freed (the ASR model, the speaker model); 3 uploads" in second


def test_on_the_cpu_it_does_nothing_and_says_so(tmp_path):
    class Inspector(pl.Callback):
        def on_train_start(self, trainer, pl_module):
            self.children = set(dict(pl_module.named_children()))

    inspector = Inspector()
    with nemo_log() as lines:
        make_trainer(tmp_path, callbacks=[inspector]).fit(with_validation_models(), loader([cached()]))
    assert {"_codec_model", "_eval_asr_model"} <= inspector.children
    assert [line for line in lines if line.startswith("Offloading")] == [
        "Offloading does nothing: this run is on the CPU, so there is no device memory to free."
    ]


@on_second_device
def test_train_mode_and_bf16_true_reach_neither_the_codec_nor_the_validation_models(device, tmp_path):
    class Inspector(pl.Callback):
        def on_train_batch_end(self, trainer, pl_module, *_):
            pl_module.train()
            parts = torch.nn.ModuleList(auxiliary_models(pl_module).values())
            self.in_train_mode = [part for part in parts if part.training]
            self.dtypes = {weight.dtype for weight in parts.parameters()}

    inspector = Inspector()
    witness = watch(with_validation_models(), device, tmp_path, [raw()], callbacks=[inspector], precision="bf16-true")
    assert witness.codec_runs == [(0, device, device)]
    assert (inspector.in_train_mode, inspector.dtypes) == ([], {torch.float32})


@on_second_device
def test_weights_can_be_loaded_after_trainer_validate(device, tmp_path):
    model = with_validation_models(Stock)
    trainer = trainer_on(device, tmp_path, callbacks=[OffloadAuxiliaryModels()])
    (metrics,) = trainer.validate(model, loader([cached()]), verbose=False)
    assert {"val/cer", "val/ssim"} <= set(metrics)
    for part in auxiliary_models(model).values():
        part.load_state_dict({name: torch.ones_like(value) for name, value in part.state_dict().items()})
        assert next(part.parameters()).eq(1).all()


@on_second_device
def test_one_model_validates_trains_and_validates_again_with_one_trainer(device, tmp_path):
    model, witness, batches = with_validation_models(), Witness(), loader([cached()])
    trainer = trainer_on(device, tmp_path, callbacks=[witness])
    trainer.validate(model, batches, verbose=False)
    trainer.fit(model, batches)
    trainer.validate(model, batches, verbose=False)
    assert (witness.training, witness.validation) == ([NOTHING], [CODEC | VALIDATION_MODELS] * 2)
    assert all({"val/cer", "val/ssim"} <= set(metrics) for metrics in witness.metrics)


@on_second_device
def test_audio_examples_reach_tensorboard_and_a_csv_logger_is_refused_as_in_stock(device, tmp_path):
    board = pl.loggers.TensorBoardLogger(tmp_path)
    trainer_on(device, tmp_path, logger=board).validate(build_model(Ours), loader([cached()]), verbose=False)
    assert "Example_0/target" in EventAccumulator(board.log_dir).Reload().Tags()["audio"]
    for kind in (Stock, Ours):
        trainer = trainer_on(device, tmp_path, logger=pl.loggers.CSVLogger(tmp_path))
        with pytest.raises(ValueError, match="Invalid logger type"):
            trainer.validate(build_model(kind), loader([cached()]))


@pytest.mark.parametrize("fails", [False, True])
@on_second_device
def test_a_run_leaves_a_stock_model_whole_and_nothing_on_the_device(device, tmp_path, fails):
    class Failure(pl.Callback):
        def on_validation_batch_end(self, *_):
            raise ZeroDivisionError

    model = with_validation_models(Stock)
    children = dict(model.named_children())
    callbacks = [OffloadAuxiliaryModels(), *([Failure()] if fails else [])]
    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        watch(model, device, tmp_path, [raw()], validate=True, callbacks=callbacks)
    assert on_device(model) == NOTHING
    assert dict(model.named_children()) == children
    assert "encode" not in vars(model._codec_model)
    assert on_device(model.to(device)) == CODEC | VALIDATION_MODELS


@on_second_device
def test_do_tts_equals_stocks_during_and_after_a_run(device, tmp_path):
    def speak(model):
        audio, _ = model.do_tts("hello", use_local_transformer=False, temperature=0.0)
        return audio.cpu()

    class Speaker(pl.Callback):
        def __init__(self):
            self.speech = []

        def on_train_epoch_end(self, trainer, pl_module):
            self.speech.append(speak(pl_module))

        on_fit_end = on_train_epoch_end  # By then Lightning has moved the model to the CPU.

    speech = {}
    for kind in (Stock, Ours):
        model, speaker = with_validation_models(kind), Speaker()
        watch(model, device, tmp_path, [cached()], callbacks=[speaker])
        speech[kind] = [*speaker.speech, speak(model.to(device))]
    torch.testing.assert_close(speech[Ours], speech[Stock])
    assert on_device(model) == CODEC  # The validation models do not follow the subclass into inference.


@on_second_device
def test_a_resumed_run_starts_offloaded_and_continues_as_stocks_does(device, tmp_path):
    runs = {}
    for kind in (Stock, Ours):
        first = trainer_on(device, tmp_path)
        first.fit(with_validation_models(kind), loader([raw(), cached()]))
        first.save_checkpoint(tmp_path / "last.ckpt")
        runs[kind] = witness = Witness()
        second = trainer_on(device, tmp_path, max_epochs=2, num_sanity_val_steps=1, callbacks=[witness])
        second.fit(
            with_validation_models(kind),
            loader([cached(), raw()]),
            loader([cached()]),
            ckpt_path=tmp_path / "last.ckpt",
        )
    assert runs[Ours].training == [NOTHING, CODEC]
    torch.testing.assert_close(runs[Ours].losses, runs[Stock].losses, rtol=1e-5, atol=0)
    assert set(runs[Ours].metrics[-1]) == set(runs[Stock].metrics[-1]) >= {"val/cer", "val/ssim"}


class Scorer(torch.nn.Linear):
    """Places itself as UTMOSv2's model does. That package is on no registry, and its weights are a download."""

    def predict(self, *, val_list, device="cuda:0"):
        self.eval().to(device)
        self.ran_on = self.weight.device
        return [{"predicted_mos": 3.0} for _ in val_list]


@on_second_device
def test_utmos_runs_on_this_ranks_device_and_leaves_afterwards(device, tmp_path):
    scorer, model = Scorer(256, 256), with_validation_models(Stock)
    model.use_utmos = True
    model._utmos_calculator = SimpleNamespace(
        model=scorer, process_directory=lambda _, val_list, **__: scorer.predict(val_list=val_list)
    )

    class Inspector(pl.Callback):
        def on_train_epoch_end(self, *_):
            self.scorer_was_on = scorer.weight.device

    inspector = Inspector()
    witness = watch(model, device, tmp_path, [cached()], validate=True, callbacks=[OffloadAuxiliaryModels(), inspector])
    assert "val/utmos" in witness.metrics[0]
    assert (scorer.ran_on, inspector.scorer_was_on.type) == (device, "cpu")


@on_second_device
def test_a_training_step_that_runs_the_asr_model_is_told_which_switch_to_turn(device, tmp_path):
    class Listens(Stock):
        def training_step(self, batch, batch_idx):
            self._eval_asr_model.transcribe([torch.zeros(1600)], verbose=False)

    with pytest.raises(InputError, match=r"ran the ASR model.*model\.offload\.validation_models=false"):
        watch(with_validation_models(Listens), device, tmp_path, [cached()], callbacks=[OffloadAuxiliaryModels()])


@on_second_device
def test_preference_optimization_keeps_the_models_that_give_its_rewards(device, tmp_path):
    class Stop(pl.Callback):
        def on_train_start(self, trainer, pl_module):
            raise InterruptedError(sorted(on_device(pl_module)))

    model = build_model(EasyMagpieTTSModelOnlinePO, reference_free=True)
    with pytest.raises(InterruptedError, match=r"\['asr', 'speaker'\]"):
        watch(model, device, tmp_path, [cached()], callbacks=[OffloadAuxiliaryModels(), Stop()])


def test_the_callback_leaves_other_models_alone(tmp_path):
    from lightning.pytorch.demos.boring_classes import BoringModel

    trainer = make_trainer(tmp_path, callbacks=[OffloadAuxiliaryModels()], limit_train_batches=1, limit_val_batches=1)
    with nemo_log() as lines:
        trainer.fit(BoringModel())
    assert lines == ["Offloading does nothing: BoringModel is not an EasyMagpieTTSModel or a MagpieTTSModel."]


def test_the_callback_refuses_multi_turn_on_a_class_that_would_ignore_it(tmp_path):
    trainer = make_trainer(tmp_path, callbacks=[OffloadAuxiliaryModels()])
    with pytest.raises(InputError, match=r"ignores model\.use_multiturn_dataset"):
        trainer.fit(build_model(Stock, **MULTI_TURN), loader([cached()]))


def test_a_switch_that_is_not_a_boolean_is_refused():
    with pytest.raises(InputError, match="codec='no' is not valid; use true or false"):
        OffloadAuxiliaryModels(codec="no")
