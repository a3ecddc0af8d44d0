"""What `cache-codes` caches for each layout, against what NeMo's own loaders give from the raw audio."""

import json

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet, MonoCut, Recording, SupervisionSegment
from lhotse.array import Array, TemporalArray
from lhotse.shar import ArrayTarWriter, AudioTarWriter, JsonlShardWriter
from lhotse.shar.utils import to_shar_placeholder
from lhotse.utils import fastcopy
from omegaconf import OmegaConf

from nemo_ext import Accelerate
from nemo_ext import OffloadedEasyMagpieTTSModel as Ours
from nemo_ext.cli.toys.tts_models import tiny_codec
from nemo_ext.errors import InputError
from nemo_ext.tts.codec_record import refuse_codes_of_another_codec
from tests.support.damaged_sets import KINDS, damaged
from tests.support.tiny_emtts import assets, build_model, make_trainer
from tests.tts.conversations import UTTERANCE, conversation, write_shar
from tests.tts.test_cache_codes import alone, contents, data, loud, padded, run

SPEAKER = "| Language:de Dataset:books Speaker:7 |"
# The target's offset and duration, and the context's. 0.2 s is a whole number of frames.
SEGMENTS = ((0.0, 0.2, 0.75, 0.25), (0.31, 0.37, 0.0, 0.3))


def write_speech(folder, rate=16_000, channels=1):
    audio = np.random.default_rng(0).uniform(-0.3, 0.3, (rate, channels)) * np.linspace(0.2, 1, rate)[:, None]
    soundfile.write(folder / "speech.wav", audio, rate, subtype="PCM_16")
    return soundfile.read(folder / "speech.wav", dtype="float32")[0]


def write_rows(path, *changes):
    row = {"audio_filepath": "speech.wav", "duration": 0.2, "text": "hi"}
    path.write_text("".join(f"{json.dumps(row | change)}\n" for change in changes))
    return path


def write_segments(folder):
    keys = ("offset", "duration", "context_audio_offset", "context_audio_duration")
    both = {"speaker": SPEAKER, "context_audio_filepath": "speech.wav"}
    return write_rows(folder / "rows.json", *(dict(zip(keys, each, strict=True)) | both for each in SEGMENTS))


def write_nvidias_layout(root, speech):
    """A shard for each of `SEGMENTS`. The cuts name their source files, and the audio is in folders beside them."""
    recording, fields = Recording.from_file(speech), {}
    for number, (offset, duration, *context) in enumerate(SEGMENTS):
        custom = {"context_recording_id": "speech"}
        said = SupervisionSegment("s", "speech", offset, duration, text="hi", speaker=SPEAKER, custom=custom)
        cut = MonoCut(f"cut-{number}", offset, duration, 0, [said], recording=recording)
        for name, part in {"cuts": cut, "target_audio": cut, "context_audio": MonoCut("c", *context, 0)}.items():
            (root / name).mkdir(parents=True, exist_ok=True)
            path = str(
                root / name / (f"cuts.{number:06d}.jsonl.gz" if name == "cuts" else f"recording.{number:06d}.tar")
            )
            fields.setdefault(name, []).append(path)
            if name == "cuts":
                with JsonlShardWriter(path, shard_size=None) as writer:
                    writer.write(cut)
            else:
                part.recording = recording
                with AudioTarWriter(path, shard_size=None, format="flac") as writer:
                    writer.write(cut.id, part.load_audio(), part.sampling_rate, to_shar_placeholder(recording, part))
    return fields


def stocks_codes(model, loader):
    """Each target's codes from one-row batches of raw audio, shortest first."""
    codes = [model._codec_helper.audio_to_codes(batch["audio"], batch["audio_lens"])[0][0] for batch in loader]
    return [each.tolist() for each in sorted(codes, key=torch.numel)]


@pytest.fixture(scope="module")
def stock():
    return build_model()


@pytest.mark.parametrize("rate", [8_000, 16_000, 22_050])
def test_each_layout_gives_the_codes_that_stocks_lhotse_loader_trains_on(tmp_path, stock, rate):
    write_speech(tmp_path, rate)
    fields = write_nvidias_layout(tmp_path / "nvidia", tmp_path / "speech.wav")
    raw = data("", 1) | {"volume_norm": True}
    raw["dataset"]["shar_path"] = fields
    targets = stocks_codes(stock, stock.get_lhotse_dataloader(OmegaConf.create(raw)))
    cuts = CutSet.from_shar(fields=fields).to_eager()
    contexts = [alone(loud(cut.context_audio.resample(16_000).load_audio()[0])) for cut in cuts]
    assert len(targets[0][0]) == 11  # Stock adds a frame to a target that ends on one.

    for number, source in enumerate((write_segments(tmp_path), tmp_path / "nvidia", tmp_path / "nvidia" / "cuts")):
        output = tmp_path / f"shar{number}"
        assert run(source, output) == 0
        cached = [(cut.target_codes.load(), cut.context_codes.load()) for cut in CutSet.from_shar(in_dir=output)]
        assert [(target.tolist(), context.tolist()) for target, context in cached] == [
            *zip(targets, contexts, strict=True)
        ]


def test_at_the_codecs_rate_a_manifest_gives_the_codes_of_stocks_manifest_dataset_too(tmp_path, stock):
    write_speech(tmp_path)
    meta = {"manifest_path": str(write_segments(tmp_path)), "audio_dir": str(tmp_path), "feature_dir": None}
    target = "nemo.collections.tts.data.text_to_speech_dataset.MagpieTTSDataset"
    config = {
        "dataset": {"_target_": target, "dataset_meta": {"rows": meta}},
        "dataloader_params": {"batch_size": 1, "num_workers": 0},
    }
    stock.setup_test_data(OmegaConf.create(config))
    assert run(tmp_path / "rows.json", tmp_path / "shar") == 0
    assert [codes for _, codes in contents(tmp_path / "shar")] == stocks_codes(stock, stock.test_dataloader())


def test_stereo_is_averaged_in_a_manifest_and_in_cuts_with_relative_paths_and_blank_lines(tmp_path):
    expected = alone(padded(loud(write_speech(tmp_path, channels=2).mean(axis=1))))
    cut = conversation(tmp_path, UTTERANCE, cached=False).drop_custom("context_codes")
    cut.target_audio = Recording.from_file(tmp_path / "speech.wav", relative_path_depth=1)
    (tmp_path / "cuts.jsonl").write_text(f"\n{json.dumps(cut.to_dict())}\r\n \n")
    assert run(f"{write_rows(tmp_path / 'a.json', {'duration': 1.0})},{tmp_path}/cuts.jsonl", tmp_path / "shar") == 0
    assert [codes for _, codes in contents(tmp_path / "shar")] == [expected] * 2


def test_languages_and_marks_reach_stocks_loader_from_several_manifests(tmp_path, stock):
    write_speech(tmp_path)
    write_rows(tmp_path / "a.json", {"lang": "de"}, {"_skipme": True}, {"validation_status": "fail"}, {})
    write_rows(tmp_path / "b.json", {"language": "fr", "normalized_text": "high"}, {"speaker": SPEAKER})
    assert run(f"{tmp_path}/a.json,{tmp_path}/b.json", tmp_path / "shar") == 0
    batch = next(iter(stock.get_lhotse_dataloader(OmegaConf.create(data(tmp_path / "shar", 9)))))
    assert (batch["languages"], batch["raw_texts"]) == (["de", "en", "fr", "de"], ["hi", "hi", "high", "hi"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"context_audio_codes_path": "a.pt"}, "line 1: nothing says which codec made context_audio_codes_path"),
        ({"context_audio_filepath": "speech.wav", "context_audio_offset": "3s"}, "context_audio_offset is '3s'"),
        ({"context_audio_filepath": "speech.wav", "context_audio_offset": 3}, "ends at 1.00 s, before offset 3"),
        ({"tokenizer_names": "german"}, "give a list of names"),
        ({"audio_filepath": ["speech.wav", "speech.wav"]}, "lists several files"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(tmp_path, capsys, change, message):
    write_speech(tmp_path)
    assert run(write_rows(tmp_path / "rows.json", change), tmp_path / "shar") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("name", "message"), [("prompts", "would not read"), ("../away", "but no context_audio")])
def test_contexts_that_are_not_where_they_belong_are_never_dropped(tmp_path, capsys, name, message):
    write_speech(tmp_path)
    write_nvidias_layout(root := tmp_path / "nvidia", tmp_path / "speech.wav")
    (root / "context_audio").rename(root / name)
    assert run(root, tmp_path / "shar") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("layout", ["nvidia", "one folder"])
def test_a_damaged_shar_is_refused_by_the_shards_name_before_anything_is_written(tmp_path, capsys, layout):
    write_speech(tmp_path)
    fields = write_nvidias_layout(source := tmp_path / "nvidia", tmp_path / "speech.wav")
    if layout == "one folder":
        (source := tmp_path / "flat").mkdir()
        audio = dict.fromkeys(("target_audio", "context_audio"), "flac")
        cuts = CutSet.from_shar(fields=fields).map(lambda cut: fastcopy(cut, start=0))
        cuts.map(without_origin).to_shar(source, audio, shard_size=1, warn_unused_fields=False)
    for shard in sorted(source.rglob("*.00000?.*")):
        for kind in KINDS:
            with damaged(shard, kind, seed=0):
                assert run(source, tmp_path / "shar") == 2, (shard, kind)
            assert shard.name.split(".")[1] in capsys.readouterr().err, (shard, kind)
            assert not (tmp_path / "shar").exists()


def without_origin(cut):
    return cut.drop_custom("shard_origin")


def write_another_codec(path):
    torch.manual_seed(1)  # NeMo's loader leaves the seed at 0, which gives the usual codec again.
    tiny_codec().save_to(str(path))


def test_a_model_refuses_codes_of_another_codec_by_both_names(tmp_path):
    write_speech(tmp_path)
    assert run(write_rows(tmp_path / "rows.json", {}), tmp_path / "shar") == 0
    write_another_codec(tmp_path / "other.nemo")
    other = {"codecmodel_path": str(tmp_path / "other.nemo")}
    message = r"shar/cuts\.000000\.jsonl\.gz holds codes of codec\.nemo \(50 Hz.*codecmodel_path is other\.nemo \(50 Hz"
    with pytest.raises(InputError, match=message):
        build_model(Ours, **other, train_ds=data(tmp_path / "shar", 1))
    nested = {"dataset": {"input_cfg": [{"type": "lhotse_shar", "shar_path": [[str(tmp_path / "shar"), 1.0]]}]}}
    with pytest.raises(InputError, match=message):
        build_model(Ours, **other).setup_training_data(OmegaConf.create(nested | {"use_lhotse": True}))

    with pytest.raises(InputError, match=message):
        make_trainer(tmp_path, callbacks=[Accelerate()]).fit(build_model(**other, train_ds=data(tmp_path / "shar", 1)))

    (tmp_path / "renamed.nemo").write_bytes((assets() / "codec.nemo").read_bytes())
    model = build_model(Ours, codecmodel_path=str(tmp_path / "renamed.nemo")).bfloat16()
    model.setup_training_data(OmegaConf.create(data(tmp_path / "shar", 1)))


def test_a_shar_that_was_merged_from_two_codecs_caches_is_refused_by_the_shard(tmp_path, stock):
    write_speech(tmp_path)
    rows, shar = write_rows(tmp_path / "rows.json", {}, {}), tmp_path / "shar"
    write_another_codec(tmp_path / "other.nemo")
    assert run(rows, shar, "--shard-size", "1") == 0
    assert run(rows, tmp_path / "other", "--shard-size", "1", "--codec", str(tmp_path / "other.nemo")) == 0
    for path in (tmp_path / "other").glob("*.000001.*"):
        path.replace(shar / path.name)
    listed = [str(path) for path in sorted(shar.glob("cuts.*"))]
    for shar_path in (str(shar), {"cuts": listed}, {"cuts": f"{shar}/cuts.{{000000..000001}}.jsonl.gz"}):
        with pytest.raises(InputError, match=r"cuts\.000001\.jsonl\.gz holds codes of other\.nemo"):
            refuse_codes_of_another_codec(stock, OmegaConf.create({"shar_path": shar_path}))


def test_nvidias_codes_are_judged_by_their_frames_and_not_by_the_rate_that_they_claim(tmp_path, stock):
    write_speech(tmp_path)
    cuts = write_nvidias_layout(tmp_path / "nvidia", tmp_path / "speech.wav")["cuts"][1:]  # One cut of 0.37 s.
    codes = str(tmp_path / "codes.000001.tar")

    def check(frames):
        # NVIDIA's script writes 21.5 Hz unless it is told the codec's rate.
        manifest = TemporalArray(Array("shar", "", "", [2, frames]), temporal_dim=-1, frame_shift=1 / 21.5, start=0)
        with ArrayTarWriter(codes, shard_size=None, compression="numpy") as writer:
            writer.write("cut-1", np.zeros((2, frames), np.int32), manifest)
        refuse_codes_of_another_codec(stock, {"shar_path": {"cuts": cuts, "target_codes": [codes]}})

    check(19)
    with pytest.raises(InputError, match=r"codes\.000001\.tar holds codes of a codec of about 21\.6 Hz"):
        check(8)


def test_a_cache_that_names_no_codec_is_refused_by_its_frame_rate(tmp_path):
    cut = conversation(tmp_path, UTTERANCE, cached=False).attach_tensor("target_codes", np.zeros((2, 22), np.int32))
    with pytest.raises(InputError, match=r"a codec of about 22 Hz and 2 codebooks, but .* codec\.nemo \(50 Hz"):
        build_model(Ours, train_ds=data(write_shar(tmp_path, [cut]), 1))
