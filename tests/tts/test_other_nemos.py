"""Our models and data on a NeMo with a multi-turn of its own, played by `MainBranch`, and on one with no such model."""

import runpy
from unittest import mock

import nemo
import pytest
import torch

from nemo_ext import ExactEvaluation, OffloadAuxiliaryModels
from nemo_ext import OffloadedEasyMagpieTTSModel as Ours
from nemo_ext.cli.convert.emtts import to_stock
from nemo_ext.errors import InputError
from nemo_ext.tts import stock
from tests.releases.scenes import dialogue_batch
from tests.releases.test_v1 import EXPECTED, FILES
from tests.support.logs import nemo_log
from tests.support.main_branch_emtts import MainBranch, NemosOwnReaderError, our_class_on_the_main_branch
from tests.support.tiny_emtts import MULTI_TURN, build_model, loader, make_batch, make_trainer
from tests.tts.conversations import conversation, write_shar


def test_a_released_multi_turn_model_keeps_its_loss_there_and_after_being_saved_there(monkeypatch, tmp_path):
    monkeypatch.chdir(FILES)  # where its codec is
    with our_class_on_the_main_branch() as kind:
        there = kind.restore_from("multi_turn.nemo").eval()
        assert isinstance(there, MainBranch)
        there.save_to(str(tmp_path / "saved.nemo"))
        losses = [there.training_step(dialogue_batch(), 0).item()]
    losses.append(Ours.restore_from(str(tmp_path / "saved.nemo")).eval().training_step(dialogue_batch(), 0).item())
    assert losses == pytest.approx([EXPECTED["multi_turn_loss"]] * 2, rel=1e-5)
    with pytest.raises(InputError, match="cannot reproduce use_multiturn_dataset"):
        to_stock(dict(there.cfg))


def test_our_conversations_never_reach_nemos_reader(tmp_path):
    shar = write_shar(tmp_path, [conversation(tmp_path)])
    data = {"use_lhotse": True, "volume_norm": False, "dataset": {"shar_path": shar, "batch_size": 1, "shard_seed": 0}}
    with pytest.raises(NemosOwnReaderError):
        build_model(MainBranch, **MULTI_TURN, train_ds=data)
    with our_class_on_the_main_branch() as kind:
        batch = next(iter(build_model(kind, **MULTI_TURN, train_ds=data).train_dataloader()))
    assert batch["user_audio_turn_splitted"].any(dim=1).tolist() == [True, True]


def test_the_lean_steps_stand_aside_there_and_say_so():
    with our_class_on_the_main_branch() as kind, nemo_log() as lines:
        build_model(kind)
    assert any("keep stock's steps" in line and "process_batch" in line for line in lines)


def test_weights_of_nemos_own_multi_turn_are_told_apart():
    with pytest.raises(InputError, match="one more text token"):
        build_model(Ours, **MULTI_TURN).load_state_dict(build_model(MainBranch, **MULTI_TURN).state_dict())


def test_the_callback_warns_before_nemos_reader_gets_conversations(tmp_path):
    batch = make_batch() | {"agent_mask": torch.ones(2, 13, dtype=torch.bool)}
    with nemo_log() as lines:
        trainer = make_trainer(tmp_path, callbacks=[OffloadAuxiliaryModels()])
        trainer.validate(build_model(MainBranch, **MULTI_TURN), loader([batch]), verbose=False)
    assert any("takes a cut without `task` for plain TTS" in line for line in lines)


def test_the_exact_loss_counts_the_steps_that_nemos_own_mask_keeps(tmp_path):
    model = build_model(MainBranch, **MULTI_TURN, mask_user_on_loss=True)
    batches = [make_batch(steps) | {"agent_mask": (torch.arange(13) < steps).expand(2, -1)} for steps in (1, 9)]

    def loss(batches, *callbacks):
        trainer = make_trainer(tmp_path, callbacks=list(callbacks))
        return trainer.validate(model, loader(batches), verbose=False)[0]["val_loss"]

    short, long = (loss([batch]) for batch in batches)
    assert loss(batches, ExactEvaluation()) == pytest.approx((short + 9 * long) / 10, rel=1e-6)


def test_an_older_nemo_is_told_that_tts_needs_3_0():
    with mock.patch.object(nemo, "__version__", "2.7.3"), pytest.raises(InputError, match=r"TTS needs NeMo 3\.0"):
        runpy.run_path(stock.__file__)
