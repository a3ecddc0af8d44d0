"""`nemo-ext cache-codes`, against the codec run on each recording alone."""

import errno
import functools
import itertools
import json
import os
import random
import shutil
import signal
import sys

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet
from nemo.collections.common.data.lhotse.cutset import read_cutset_from_config
from nemo.collections.tts.models import AudioCodecModel

from nemo_ext import OffloadedEasyMagpieTTSModel as Ours
from nemo_ext.cli import cache_codes
from nemo_ext.cli.main import main
from nemo_ext.errors import InputError
from nemo_ext.tts.batches import needs_codec
from nemo_ext.tts.conversation_dataset import ConversationDataset
from tests.support.stopping import SIGNALS, disk_full_at, run_with_forks, signal_at
from tests.support.tiny_emtts import MULTI_TURN, Stock, assets, build_model, make_trainer
from tests.tts.conversations import AGENT_AUDIO, RATE, USER_AUDIO, conversation

LENGTHS = (3000, 3100, 5000, 3200, 700, 4990, 3000)  # Some have the same number of frames.


def noise(index):
    return np.random.default_rng(index).uniform(-0.2, 0.2, LENGTHS[index]).astype(np.float32)


@functools.cache
def codec():
    return AudioCodecModel.restore_from(str(assets() / "codec.nemo"), map_location="cpu").eval()


def alone(audio):
    return codec().encode(audio=torch.from_numpy(audio)[None], audio_len=torch.tensor([len(audio)]))[0][0].tolist()


def padded(audio):
    """As NeMo's datasets pad a target."""
    return np.pad(audio, (0, 320 - len(audio) % 320))


def loud(audio):
    return 0.95 * (audio / np.abs(audio).max())


def run(source, output, *options):
    return main(["cache-codes", str(source), str(output), "--codec", str(assets() / "codec.nemo"), *options])


def contents(folder):
    return [(cut.id, cut.target_codes.load().tolist()) for cut in CutSet.from_shar(in_dir=folder)]


def data(folder, rows):
    dataset = {"shar_path": str(folder), "batch_size": rows, "shard_seed": 0, "force_finite": True}
    return {"use_lhotse": True, "volume_norm": False, "dataset": dataset}


@pytest.fixture
def manifest(tmp_path):
    with (tmp_path / "train.json").open("w") as lines:
        for index, samples in enumerate(LENGTHS):
            soundfile.write(tmp_path / f"{index}.wav", noise(index), RATE, subtype="FLOAT")
            entry = {"audio_filepath": f"{index}.wav", "duration": samples / RATE, "text": "007", "speaker": index}
            context = {"context_audio_filepath": f"{index - 1}.wav"} if index else {"context_text": "calm"}
            print(json.dumps(entry | context), file=lines)
    return tmp_path / "train.json"


@pytest.mark.parametrize("batching", [[], ["--batch-duration", "9"]])
def test_a_manifests_codes_are_those_of_each_recording_alone_and_stock_trains_on_them(manifest, tmp_path, batching):
    assert run(manifest, tmp_path / "shar", "--shard-size", "5", *batching) == 0
    cuts = list(CutSet.from_shar(in_dir=tmp_path / "shar"))
    expected = [alone(loud(noise(index))) for index in range(len(LENGTHS))]
    assert [cut.target_codes.load().tolist() for cut in cuts] == [alone(padded(loud(noise(i)))) for i in range(7)]
    assert [cut.context_codes.load().tolist() for cut in cuts[1:]] == expected[:-1]
    assert (cuts[0].supervisions[0].text, cuts[0].supervisions[0].context_text) == ("007", "calm")
    trainer = make_trainer(tmp_path)
    trainer.fit(build_model(Stock, trainer=trainer, train_ds=data(tmp_path / "shar", 4)))
    assert trainer.global_step == 2


def test_recordings_of_one_length_share_a_batch(manifest, tmp_path, monkeypatch):
    sizes, encode = [], AudioCodecModel.encode
    monkeypatch.setattr(
        AudioCodecModel, "encode", lambda self, **given: sizes.append(len(given["audio"])) or encode(self, **given)
    )
    run(manifest, tmp_path / "shar", "--batch-duration", "1")
    assert sorted(sizes) == [1, 1, 1, 2, 3, 5]  # 16 frames fit three times in a second, and 10 five times.


@pytest.mark.parametrize("form", ["cuts", "shar"])
@pytest.mark.parametrize("stereo", [False, True])
def test_cached_conversations_train_as_raw_ones_do_without_the_codec(tmp_path, form, stereo):
    cuts = CutSet([conversation(tmp_path, cached=False, stereo=stereo).drop_in_memory_data()])
    del cuts[0].custom["context_codes"]
    source = tmp_path / "source"
    if form == "cuts":
        cuts.to_file(source := tmp_path / "cuts.jsonl.gz")
    else:
        source.mkdir()
        cuts.to_shar(source, {"recording": "wav"} | ({} if stereo else {"target_audio": "wav"}))
        cuts = CutSet.from_shar(in_dir=source).to_eager()
    assert run(source, tmp_path / "shar", "--no-volume-norm") == 0

    model = build_model(Ours, **MULTI_TURN, frame_stacking_factor=2, train_ds=data(tmp_path / "shar", 1))
    cached = next(iter(model.train_dataloader()))
    raw = ConversationDataset.for_model(model, volume_norm=False, mode="train")[cuts]
    assert cached["audio_codes"][0].tolist() == alone(raw["audio"][0].numpy())
    assert cached["user_turn_codes"].tolist() == [alone(turn.numpy()) for turn in raw["user_audio_turn_splitted"]]
    mixed = {key: value for key, value in cached.items() if not key.startswith("user_turn_codes")}
    mixed |= {key: value for key, value in raw.items() if key.startswith("user_audio")}
    assert (needs_codec(cached, model.cfg), needs_codec(mixed, model.cfg)) == (False, True)
    expected = model.training_step(mixed, 0)
    model._codec_helper = None
    assert model.training_step(cached, 0) == expected


def test_a_cropped_cut_falls_back_on_its_audio_or_says_that_it_has_none(tmp_path):
    talk = conversation(tmp_path, cached=False)
    del talk.custom["context_codes"]
    CutSet([talk, talk.truncate(offset=0.1)]).to_file(tmp_path / "cuts.jsonl")
    run(tmp_path / "cuts.jsonl", tmp_path / "shar", "--no-volume-norm")
    whole, later = CutSet.from_shar(in_dir=tmp_path / "shar")
    assert later.target_codes.load().tolist() == alone(padded(AGENT_AUDIO[1600:]))
    dataset = ConversationDataset.for_model(build_model(Ours, **MULTI_TURN), volume_norm=False, mode="train")
    batch = dataset[CutSet([whole.truncate(offset=0.5), later])]
    assert batch["user_audio_turn_splitted"].tolist() == [USER_AUDIO[8000:11200].tolist()]
    assert batch["user_turn_codes_indices"].tolist() == [[1, 0, 1600], [1, 6400, 9600]]
    with pytest.raises(InputError, match="has no audio, and the user's is needed"):
        dataset[CutSet([later.truncate(offset=0.4)])]


@pytest.mark.slow
def test_a_signal_or_a_full_disk_at_any_point_leaves_a_whole_cache_or_one_that_resumes(manifest, tmp_path):
    manifest.write_text("".join(manifest.read_text().splitlines(keepends=True)[:3]))
    output, rng, outcomes, calls = tmp_path / "shar", random.Random(0), set(), tmp_path / "calls"

    def count_calls():
        counter, exit_now = itertools.count(), os._exit
        sys.setprofile(lambda _, event, __: event in ("call", "c_call") and next(counter))
        os._exit = lambda status: (calls.write_text(str(next(counter))), exit_now(status))

    def forks(_):
        inputs = snapshot(tmp_path)
        assert (yield count_calls) == 0
        expected, total = contents(output), int(calls.read_text())
        stops = [signal_at(rng.randrange(total), SIGNALS[index % 4]) for index in range(10)]
        for stop in (*stops, *map(disk_full_at, (0, 20, 300, 15_000))):
            shutil.rmtree(output)
            outcomes.add((yield stop))
            if (output / "cuts.000000.jsonl.gz").exists() and not (output / "unfinished").exists():
                assert contents(output) == expected
            assert (yield lambda: None) == 0
            assert contents(output) == expected
            assert len(list(output.iterdir())) == 2 * 4 + 1
        assert inputs.items() <= snapshot(tmp_path).items()

    args = ["cache-codes", manifest, output, "--codec", assets() / "codec.nemo", "--shard-size", 2]
    assert run_with_forks(args, cache_codes, "resumable_output", forks) == 0
    assert outcomes >= {2, 128 + signal.SIGKILL, 128 + signal.SIGTERM}


def test_after_a_bad_file_only_the_shards_whose_input_changed_are_redone(manifest, tmp_path, capsys):
    (tmp_path / "6.wav").write_text("not audio")
    assert run(manifest, tmp_path / "shar", "--shard-size", "2") == 2
    assert "train.json, line 7: cannot load" in capsys.readouterr().err
    lines = manifest.read_text().splitlines(keepends=True)
    manifest.write_text("".join([*lines[:2], lines[3]]))
    assert run(manifest, tmp_path / "shar", "--shard-size", "2") == 0
    assert "Wrote 1 cuts" in (said := capsys.readouterr().out) and "kept 2 " in said
    assert [codes for _, codes in contents(tmp_path / "shar")] == [alone(padded(loud(noise(i)))) for i in (0, 1, 3)]


@pytest.mark.parametrize(
    ("source", "output", "options", "message"),
    [
        ("nowhere.json", "shar", [], "nowhere.json does not exist"),
        ("train.json", ".", [], "neither empty nor marked as the output"),
        (".", "shar", [], "holds no cuts"),
        ("0.wav", "shar", [], "0.wav"),
        ("train.json", "shar", ["--codec", "ASR"], "is not an AudioCodecModel"),
    ],
)
def test_a_mistake_is_named(manifest, tmp_path, capsys, source, output, options, message):
    options = [str(assets() / "asr.nemo") if option == "ASR" else option for option in options]
    assert run(tmp_path / source, tmp_path / output, *options) == 2
    assert message in capsys.readouterr().err


def test_a_file_system_without_locks_is_written_all_the_same(manifest, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))  # As on Lustre mounted with `noflock`.

    assets()
    monkeypatch.setattr("fcntl.flock", unsupported)
    assert run(manifest, tmp_path / "shar") == 0
    assert len(contents(tmp_path / "shar")) == len(LENGTHS)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "theirs", [["unfinished/take1.wav", "cuts.2024.jsonl.gz"], ["cuts"], ["cuts/cuts.000000.jsonl.gz"]]
)
def test_a_folder_of_the_users_is_refused_and_untouched(manifest, tmp_path, theirs):
    for name in theirs:
        (path := tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("the user's\n")
    before = snapshot(tmp_path)
    assert run(manifest, tmp_path / "mine") == 2
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["unfinished/take1.wav", "cuts.2024.jsonl.gz", "cuts.000000.jsonl.gz"])
def test_a_file_that_the_user_put_in_an_interrupted_output_is_named_and_kept(manifest, tmp_path, capsys, name):
    (tmp_path / "6.wav").write_text("not audio")
    assert run(manifest, tmp_path / "shar", "--shard-size", "2") == 2
    (tmp_path / "shar" / name).write_text("the user's")
    manifest.write_text(manifest.read_text().splitlines()[1])
    before = snapshot(tmp_path)
    assert run(manifest, tmp_path / "shar") == 2
    assert name in capsys.readouterr().err
    assert snapshot(tmp_path) == before


def test_a_finished_output_is_left_as_it_is_by_the_same_command_and_by_another(manifest, tmp_path):
    assert run(manifest, tmp_path / "shar", "--shard-size", "4") == 0
    before = snapshot(tmp_path / "shar")
    assert run(manifest, tmp_path / "shar", "--shard-size", "4") == 0
    assert run(manifest, tmp_path / "shar", "--shard-size", "4", "--no-volume-norm") == 2
    (shorter := tmp_path / "train.jsonl").write_text("".join(manifest.read_text().splitlines(keepends=True)[:4]))
    assert run(shorter, tmp_path / "shar", "--shard-size", "4") == 2
    soundfile.write(tmp_path / "0.wav", -noise(0), RATE, subtype="FLOAT")
    assert run(manifest, tmp_path / "shar", "--shard-size", "4") == 2
    assert snapshot(tmp_path / "shar") == before
    cuts, _ = read_cutset_from_config({"shar_path": str(tmp_path / "shar"), "metadata_only": True, "shard_seed": 0})
    assert len(list(cuts)) == len(LENGTHS)  # NeMo's own listing passes over the marker.
