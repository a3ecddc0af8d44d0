import functools
import pickle

import numpy as np
import pytest
import torch
from lhotse import CutSet, NumpyFilesWriter
from omegaconf import OmegaConf

from nemo_ext import OffloadedEasyMagpieTTSModel as Ours
from nemo_ext.errors import InputError
from nemo_ext.tts.conversation_dataset import ConversationDataset
from tests.support.tiny_emtts import MULTI_TURN, build_model
from tests.tts.conversations import (
    AGENT_AUDIO,
    CODES,
    TURNS,
    USER_AUDIO,
    UTTERANCE,
    conversation,
    recording,
    write_shar,
)


@functools.cache
def model_with(**options):
    return build_model(Ours, **{**MULTI_TURN, **options})


def batch_of(*cuts, **options):
    return ConversationDataset.for_model(model_with(**options), volume_norm=False, mode="train")[CutSet(cuts)]


def steps_of(mask):
    return mask.nonzero().flatten().tolist()


def tokens(text):
    model = model_with()
    return [*model.tokenizer.encode(text, tokenizer_name="english_phoneme"), model.eos_id]


def assert_user_turns(batch, places, offset=0):
    assert batch["user_audio_turn_splitted_indices"].tolist() == places
    for turn, (_, start, end) in enumerate(places):
        assert batch["user_audio_turn_splitted_lens"][turn] == end - start
        heard = batch["user_audio_turn_splitted"][turn, : end - start]
        np.testing.assert_array_equal(heard, USER_AUDIO[offset + start : offset + end])


@pytest.mark.parametrize("stereo", [False, True])
def test_each_speaker_gets_their_own_channel(tmp_path, stereo):
    batch = batch_of(conversation(tmp_path, cached=False, stereo=stereo))
    assert_user_turns(batch, [[0, 0, 3200], [0, 8000, 11200]])
    np.testing.assert_array_equal(batch["audio"][0, :16000], AGENT_AUDIO)
    assert batch["raw_texts"] == ["hi bye"]


@pytest.mark.parametrize("stack", [1, 5])
def test_masks_and_text_lie_on_the_grid_of_steps(tmp_path, stack):
    turns = [(speaker, start, duration, text and "a") for speaker, start, duration, text in TURNS]
    batch = batch_of(conversation(tmp_path, turns), frame_stacking_factor=stack)
    assert steps_of(batch["user_mask"][0]) == [*range(10 // stack), *range(25 // stack, 35 // stack)]
    assert steps_of(batch["agent_mask"][0]) == [*range(10 // stack, 20 // stack), *range(35 // stack, 50 // stack)]
    expected = [model_with().tokenizer.pad] * (50 // stack)
    for start in (10 // stack, 35 // stack):
        expected[start : start + 2] = tokens("a")
    assert batch["text"][0].tolist() == expected
    np.testing.assert_array_equal(batch["audio_codes"][0], CODES)


def test_a_turn_that_starts_or_ends_in_mid_step_moves_to_the_later_step_and_keeps_its_length(tmp_path):
    turns = [("agent", start * 0.02, 0.12, "a") for start in (1, 11, 21, 31)]  # Six frames from an odd one.
    batch = batch_of(conversation(tmp_path, turns), frame_stacking_factor=2)
    assert steps_of(batch["agent_mask"][0]) == [1, 2, 3, 6, 7, 8, 11, 12, 13, 16, 17, 18]


@pytest.mark.parametrize("cached", [False, True])
def test_a_window_of_a_conversation_gets_its_own_part_of_every_channel(tmp_path, cached):
    batch = batch_of(conversation(tmp_path, cached=cached).truncate(offset=0.6, duration=0.3))
    assert_user_turns(batch, [[0, 0, 1600]], offset=9600)
    assert steps_of(batch["agent_mask"][0])[:10] == list(range(5, 15))
    if cached:
        np.testing.assert_array_equal(batch["audio_codes"][0], CODES[:, 30:45])
    else:
        np.testing.assert_array_equal(batch["audio"][0, :4800], AGENT_AUDIO[9600:14400])


def test_only_a_cut_that_was_cropped_while_the_agent_spoke_is_marked_so(tmp_path):
    talk = conversation(tmp_path)
    windows = [talk.truncate(duration=seconds) for seconds in (0.3, 0.6, 0.9, 0.99)]
    windows += [talk.truncate(offset=seconds) for seconds in (0.21, 0.3, 0.45)]
    starts, ends = batch_of(talk, *windows)["cropped_turns"].T
    assert (steps_of(starts), steps_of(ends)) == ([6], [1, 3])
    assert "cropped_turns" not in batch_of(talk, conversation(tmp_path, UTTERANCE, name="book"))


def test_a_single_utterance_gives_stocks_batch_and_no_user_turn(tmp_path):
    cut = conversation(tmp_path, UTTERANCE)
    dataset = {"shar_path": write_shar(tmp_path, [cut]), "batch_size": 1, "force_finite": True, "shard_seed": 0}
    config = OmegaConf.create({"volume_norm": False, "dataset": dataset})
    stock, ours = (next(iter(model.get_lhotse_dataloader(config))) for model in (build_model(), model_with()))
    for key in ("audio_codes", "context_audio_codes", "context_text_tokens"):
        assert torch.equal(ours[key], stock[key])
    assert ours["text"][0, :6].tolist() == stock["text"][0].tolist()
    assert ours["agent_mask"].all()
    assert [ours[f"user_audio_turn_splitted{suffix}"] for suffix in ("", "_lens", "_indices")] == [None] * 3


def test_a_batch_falls_back_on_audio_when_one_cut_has_no_codes(tmp_path):
    batch = batch_of(conversation(tmp_path, UTTERANCE, name="book"), conversation(tmp_path, cached=False))
    assert "audio_codes" not in batch
    assert len(batch["audio"]) == 2
    assert_user_turns(batch, [[1, 0, 3200], [1, 8000, 11200]])


def test_overlapping_user_turns_merge_and_clicks_are_dropped(tmp_path):
    turns = (("user", 0.1, 0.2, None), ("user", 0.0, 0.2, None), ("user", 0.5, 0.001, None), ("agent", 0.6, 0.4, "a"))
    assert_user_turns(batch_of(conversation(tmp_path, turns)), [[0, 0, 4800]])


def test_text_too_long_for_its_turn_is_delayed_with_a_warning_and_never_cut(tmp_path):
    turns = (("agent", 0.0, 0.1, "a" * 30), ("agent", 0.2, 0.8, "b" * 30))
    with pytest.warns(UserWarning, match="more text tokens than there are steps"):
        batch = batch_of(conversation(tmp_path, turns))
    assert batch["text"][0].tolist() == tokens("a" * 30) + tokens("b" * 30)


def test_a_model_that_does_not_listen_never_reads_the_users_channel(tmp_path):
    cut = conversation(tmp_path)
    (tmp_path / "talk.wav").unlink()
    assert batch_of(cut, condition_on_user_speech=False)["user_audio_turn_splitted"] is None


@pytest.mark.parametrize("multi_config", [False, True])
def test_the_loader_does_not_pass_the_users_audio_through_16_khz(tmp_path, multi_config):
    whistle = np.sin(2 * np.pi * 10_000 * np.arange(24_000) / 24_000).astype(np.float32)
    cut = conversation(tmp_path)
    cut.recording = recording(tmp_path / "talk.wav", whistle, 24_000)
    model = build_model(Ours, **MULTI_TURN)
    model.sample_rate = 24_000
    dataset = {"shar_path": write_shar(tmp_path, [cut]), "batch_size": 1}
    if multi_config:
        dataset = {
            "multi_config": True,
            "seed": 0,
            "shard_seed": 0,
            "shuffle": False,
            "sampler_weights": {"talks": 1.0},
            "talks": dataset,
        }
    batch = next(iter(model.get_lhotse_dataloader(OmegaConf.create({"volume_norm": False, "dataset": dataset}))))
    np.testing.assert_allclose(batch["user_audio_turn_splitted"][0, :4800], whistle[:4800], atol=1e-3)


def test_the_dataset_pickles_for_spawned_workers_before_and_after_use(tmp_path):
    cuts = CutSet([conversation(tmp_path)])
    dataset = ConversationDataset.for_model(model_with(), volume_norm=True, mode="train")
    fresh = pickle.loads(pickle.dumps(dataset))
    expected = dataset[cuts]
    for copy in (fresh, pickle.loads(pickle.dumps(dataset))):
        assert torch.equal(copy[cuts]["text"], expected["text"])


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (("narrator", 0, 1, "a"), "cut talk: supervision talk-0 has the speaker 'narrator'; use user, agent"),
        (("agent", 0, 1, None), "supervision talk-0 is the agent's and has no text"),
    ],
)
def test_a_bad_supervision_is_named(tmp_path, turn, message):
    with pytest.raises(InputError, match=message):
        batch_of(conversation(tmp_path, [turn]))


def test_cached_codes_read_through_cuts_path_are_refused_with_the_fix(tmp_path):
    cut = conversation(tmp_path).drop_custom("context_codes")
    with NumpyFilesWriter(tmp_path / "codes") as writer:
        cut.target_codes = writer.store_array("talk", CODES, frame_shift=0.02, temporal_dim=1)
    CutSet([cut]).to_file(tmp_path / "cuts.jsonl")
    dataset = {"cuts_path": str(tmp_path / "cuts.jsonl"), "batch_size": 1}
    with pytest.raises(InputError, match=r"cut talk has lost its target_codes.*use `shar_path`"):
        next(iter(model_with().get_lhotse_dataloader(OmegaConf.create({"volume_norm": False, "dataset": dataset}))))


def test_a_cut_without_the_agents_audio_is_named(tmp_path):
    with pytest.raises(InputError, match="cut talk has no channel that is the agent's alone"):
        batch_of(conversation(tmp_path, cached=False).drop_custom("target_audio"))
