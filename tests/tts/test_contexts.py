"""Conversations and utterances whose contexts differ in kind or are missing, and what validation makes of them."""

import json
import os

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet, Recording
from nemo.collections.tts.models.easy_magpietts_inference import EasyMagpieTTSInferenceModel

from nemo_ext import ExactEvaluation
from nemo_ext import OffloadedEasyMagpieTTSModel as Ours
from nemo_ext.errors import InputError
from nemo_ext.tts.batches import needs_codec
from nemo_ext.tts.conversation_dataset import ConversationDataset
from nemo_ext.tts.user_audio import with_all_contexts
from tests.support.ranks import on_ranks
from tests.support.tiny_emtts import MULTI_TURN, assets, build_model, loader, make_batch, make_trainer, with_user_turns
from tests.tts.conversations import CODES, TURNS, UTTERANCE, conversation, recording


def batch_of(model, cuts):
    return ConversationDataset.for_model(model, volume_norm=False, mode="test")[CutSet(cuts)]


def with_contexts(*lengths):
    return make_batch(len(lengths), rows=len(lengths)) | {"context_audio_codes_lens": torch.tensor(lengths)}


def test_one_batch_takes_a_context_as_audio_as_codes_and_none(tmp_path):
    model = build_model(Ours, use_multiturn_dataset=True)
    cached, raw, bare = (conversation(tmp_path, name=name) for name in ("cached", "raw", "bare"))
    del raw.custom["context_codes"], bare.custom["context_codes"]
    voice = np.random.default_rng(0).normal(0, 0.1, 1600).astype(np.float32)
    raw.context_audio = recording(tmp_path / "voice.wav", voice)
    batch = batch_of(model, [cached, raw, bare])

    whole = with_all_contexts(model, batch)
    expected, _ = model._codec_model.encode(audio=torch.from_numpy(voice)[None], audio_len=torch.tensor([1600]))
    assert whole["context_audio_codes_lens"].tolist() == [5, 5, 0]
    assert whole["context_audio_codes"][:2].tolist() == [CODES[:, :5].tolist(), expected[0].tolist()]
    assert (needs_codec(batch, model.cfg), needs_codec(whole, model.cfg)) == (True, False)
    assert model.training_step(batch, 0) == model.training_step(whole, 0)
    assert raw.has_custom("context_audio")


@pytest.mark.parametrize("form", ["shar", "manifest"])
def test_a_single_turn_batch_takes_rows_with_and_without_a_context(tmp_path, form):
    voice = np.random.default_rng(0).normal(0, 0.1, 1600).astype(np.float32)
    soundfile.write(tmp_path / "voice.wav", voice, 16_000)
    if form == "shar":
        cuts = [conversation(tmp_path, UTTERANCE, name=name).drop_custom("context_codes") for name in ("raw", "bare")]
        cuts[0].context_audio = Recording.from_file(tmp_path / "voice.wav")
        (tmp_path / "shar").mkdir()
        CutSet(cuts).to_shar(tmp_path / "shar", {"recording": "wav", "target_codes": "numpy"}, warn_unused_fields=False)
        shar = {"shar_path": str(tmp_path / "shar"), "batch_size": 2, "shard_seed": 0}
        data = {"use_lhotse": True, "volume_norm": False, "dataset": shar}
    else:
        bare = {"audio_filepath": "voice.wav", "duration": 0.1, "text": "hi"}
        rows = [bare | {"context_audio_filepath": "voice.wav", "context_audio_duration": 0.1}, bare]
        (tmp_path / "rows.json").write_text("\n".join(map(json.dumps, rows)))
        meta = {"manifest_path": str(tmp_path / "rows.json"), "audio_dir": str(tmp_path), "feature_dir": None}
        target = "nemo.collections.tts.data.text_to_speech_dataset.MagpieTTSDataset"
        dataset = {"_target_": target, "dataset_meta": {"rows": meta}}
        data = {"dataset": dataset, "dataloader_params": {"batch_size": 2, "num_workers": 0}}
    with pytest.raises(AssertionError):
        next(iter(build_model(validation_ds=data).val_dataloader()))
    model = build_model(Ours, validation_ds=data)
    batch = next(iter(model.val_dataloader()))
    assert with_all_contexts(model, batch)["context_audio_codes_lens"].tolist() == [5, 0]
    assert model.training_step(batch, 0).isfinite()


def test_timestamps_in_the_agents_text_are_not_trained_on(tmp_path):
    model = build_model(Ours, **MULTI_TURN)
    stamped = [(*turn[:3], turn[3] and f"<|12|> {turn[3]} <|15|>") for turn in TURNS]
    plain, batch = (batch_of(model, [conversation(tmp_path, turns)]) for turns in (TURNS, stamped))
    assert torch.equal(batch["text"], plain["text"])
    assert batch["raw_texts"] == ["hi bye"]


@pytest.mark.parametrize("kind", [MULTI_TURN, {}], ids=["conversations", "utterances"])
def test_only_rows_with_a_context_have_a_speaker_similarity(tmp_path, kind):
    def validate(batches, *callbacks):
        model = build_model(Ours, run_val_inference=True, **kind)
        (metrics,) = make_trainer(tmp_path, callbacks=list(callbacks)).validate(model, loader(batches), verbose=False)
        return metrics

    metrics = validate([with_contexts(8, 0, 0), with_contexts(8, 8)], ExactEvaluation())
    scores = [json.loads(path.read_text())["ssim"] for path in sorted(tmp_path.glob("val_audios/*.json"))]
    assert [score is None for score in scores] == [False, True, True, False, False]
    assert metrics["val/ssim"] == pytest.approx(np.mean([scores[0], *scores[3:]]), abs=1e-6)
    metrics = validate([with_contexts(0, 0) | {"context_audio_codes": torch.zeros(2, 2, 0, dtype=torch.long)}])
    assert ("val/cer" in metrics, "val/ssim" in metrics) == (True, False)


def train_with_resident_validation_models(world_size, folder):
    model = build_model(Ours, run_val_inference=True, offload={"validation_models": False}, **MULTI_TURN)
    trainer = make_trainer(folder, strategy="ddp_find_unused_parameters_true", devices=world_size, max_epochs=2)
    validation = with_contexts(8, 8)
    if os.environ["LOCAL_RANK"] == "1":
        validation = with_contexts(0, 0) | {"context_audio_codes": torch.zeros(2, 2, 0, dtype=torch.long)}
    trainer.fit(model, loader([make_batch(), make_batch(1)]), loader([validation]))
    return trainer.global_step, trainer.callback_metrics["val/ssim"].item()


@pytest.mark.slow
def test_two_ranks_train_on_after_a_convolutional_asr_model_and_share_the_one_ranks_similarity(tmp_path):
    results = on_ranks(2, train_with_resident_validation_models, tmp_path)
    scores = [json.loads(path.read_text())["ssim"] for path in tmp_path.glob("val_audios/rank0*.json")]
    assert list(results) == [(4, pytest.approx(np.mean(scores), abs=1e-6))] * 2


def test_the_documented_way_to_load_with_another_codec_path_keeps_the_user(tmp_path):
    model = build_model(Ours, **MULTI_TURN).eval()
    model.cfg.codecmodel_path = "elsewhere.nemo"
    model.save_to(path := str(tmp_path / "model.nemo"))
    config = Ours.restore_from(path, return_config=True)
    config.codecmodel_path = str(assets() / "codec.nemo")
    restored = Ours.restore_from(path, override_config_path=config, map_location="cpu").eval()
    assert isinstance(restored, EasyMagpieTTSInferenceModel)
    heard, unheard = (restored.training_step(batch, 0) for batch in (with_user_turns(make_batch()), make_batch()))
    assert unheard != heard == model.training_step(with_user_turns(make_batch()), 0)


@pytest.mark.parametrize("key", ["activation_checkpointing", "cas_encoder_n_layers"])
def test_a_recipe_is_refused_for_an_option_that_would_be_ignored(key):
    with pytest.raises(InputError, match=rf"model\.{key}: .*not implemented"):
        build_model(Ours, **{key: 2})


def test_a_model_that_was_saved_with_such_an_option_still_opens(tmp_path):
    model = build_model(Ours, activation_checkpointing=False)
    model.cfg.activation_checkpointing = True
    model.save_to(str(tmp_path / "model.nemo"))
    assert Ours.restore_from(str(tmp_path / "model.nemo")).cfg.activation_checkpointing
