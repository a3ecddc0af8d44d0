"""No command and no evaluation takes part of a tarred set or a Shar for the whole."""

import re
import tarfile
from unittest import mock

import pytest
import yaml
from lhotse import CutSet
from nemo.collections.common.data.lhotse.nemo_adapters import LazyNeMoIterator

from nemo_ext import ExactEvaluation
from nemo_ext.cli.clips import check_whole
from nemo_ext.cli.formats.datasets import speech_of
from nemo_ext.cli.formats.recipes import load_recipe
from nemo_ext.errors import InputError
from nemo_ext.training.manifests import shards
from nemo_ext.training.manifests.manifest import read_manifest
from tests.support.damaged_sets import KINDS, damaged
from tests.support.evaluation_sets import SHARDS, read_entries, write_entries, write_tarred
from tests.support.parity import ASR
from tests.support.tiny_asr import build_model, data, make_trainer

TARRED = {"manifest_filepath": "tarred/members.json", "tarred_audio_filepaths": "tarred/audio_{0..3}.tar"}
# The section, the path for a command line, and the files to damage.
FORMS = {
    "tarred": (TARRED | {"is_tarred": True}, "tarred/members.json", "tarred/audio_{}.tar"),
    "tarred, lhotse": (TARRED | {"use_lhotse": True}, "tarred/members.json", "tarred/audio_{}.tar"),
    "Shar audio": ({"shar_path": "shar", "use_lhotse": True}, "shar", "shar/recording.00000{}.tar"),
    "Shar cuts": ({"shar_path": "shar", "use_lhotse": True}, "shar", "shar/cuts.00000{}.jsonl.gz"),
}


@pytest.fixture
def sets(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tarred(tmp_path / "tarred", read_entries(corpus))
    (tmp_path / "shar").mkdir()
    CutSet(LazyNeMoIterator(str(corpus))).to_eager().to_shar("shar", {"recording": "wav"}, shard_size=24 // SHARDS)
    return tmp_path


def recipe(sets, section):
    (sets / "c.yaml").write_text(yaml.safe_dump({"model": {"preprocessor": dict(ASR), "train_ds": section}}))
    return "c.yaml"


def validate(section, **options):
    trainer = make_trainer(1, [ExactEvaluation()], use_distributed_sampler=False, **options)
    return trainer.validate(build_model("ctc", trainer, validation_ds=data("unused", 4) | section), verbose=False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", FORMS)
def test_a_damaged_shard_is_named_and_nothing_gives_a_result(nemo_ext, sets, form, kind):
    section, path, pattern = FORMS[form]
    config = recipe(sets, section)
    for seed in (KINDS.index(kind) % (SHARDS - 1), SHARDS - 1):
        shard = sets / pattern.format(seed)
        name = shard.name.removesuffix(".jsonl.gz").removesuffix(".tar")
        with damaged(shard, kind, seed):
            for command in (["stats", "--config", config], ["stats", path, "--config", config], ["profile", config]):
                assert name in nemo_ext(*command, status=2), (command, seed)
            if kind == "missing" and path == "shar":  # lhotse refuses it as the model is built
                expected = pytest.raises(AssertionError, match="shards available")
            else:
                expected = pytest.raises(InputError, match=re.escape(name))
            with expected:
                validate(section)


def test_some_of_a_manifests_shards_may_be_named_but_each_must_be_whole(nemo_ext, sets):
    section = FORMS["tarred"][0] | {"tarred_audio_filepaths": "tarred/audio_{1..2}.tar"}
    assert nemo_ext("stats", "--config", config := recipe(sets, section)).startswith("# 12 utterances")
    with pytest.warns(match="only some of the manifest's shards, so 12 of its 24"):
        validate(section)
    (shard := sets / "tarred/audio_2.tar").write_bytes(bytes(shard.stat().st_size))
    assert "audio_2.tar holds no recording" in nemo_ext("stats", "--config", config, status=2)
    rows = read_entries(manifest := sets / "tarred/members.json")
    write_entries(manifest, [{key: row[key] for key in row if key != "shard_id"} for row in rows])
    assert "has no shard_id" in nemo_ext("stats", "--config", config, status=2)


@pytest.mark.parametrize("form", ["tarred", "tarred, lhotse", "Shar audio"])
def test_profile_finds_damage_past_the_shards_that_it_always_reads(sets, monkeypatch, form):
    monkeypatch.setattr(shards, "_FIRST_SHARDS", 1)
    section, _, pattern = FORMS[form]
    speech = speech_of(load_recipe(recipe(sets, section)), "c.yaml")
    with mock.patch.object(tarfile, "open", wraps=tarfile.open) as opened:
        check_whole(speech, filtered=True, quick=True)
    assert opened.call_count == 1
    shard = sets / pattern.format(2)
    for kind in KINDS:
        with damaged(shard, kind, 0), pytest.raises(InputError, match=shard.stem):
            check_whole(speech, filtered=True, quick=True)


def test_a_wav_file_zeroed_from_its_first_byte_is_missing(nemo_ext, sets):
    with tarfile.open(shard := sets / "tarred/audio_1.tar") as archive:
        last = archive.getmembers()[-1]
    shard.write_bytes(shard.read_bytes()[: last.offset_data].ljust(shard.stat().st_size, b"\0"))
    assert "audio_1.tar lacks" in nemo_ext("stats", "--config", recipe(sets, FORMS["tarred"][0]), status=2)


def test_a_recording_that_nemos_loader_would_read_twice_or_never_is_refused(nemo_ext, sets):
    twice = FORMS["tarred"][0] | {"tarred_audio_filepaths": [[f"tarred/audio_{n}.tar" for n in (0, 1, 2, 3, 3)]]}
    assert "more than once" in nemo_ext("stats", "--config", recipe(sets, twice), status=2)
    with pytest.raises(InputError, match="more than once"):
        validate(twice)
    rows = read_entries(sets / "tarred/members.json")
    segment = rows[0] | {"audio_filepath": rows[0]["audio_filepath"].replace(".wav", "-sub1.wav"), "duration": 0.2}
    write_entries(sets / "tarred/members.json", [*rows, segment])
    assert "use_lhotse=true" in nemo_ext("stats", "--config", recipe(sets, FORMS["tarred"][0]), status=2)
    # `profile` takes them, since a speaker model's dataset reads such rows.
    check_whole(speech_of(load_recipe("c.yaml"), "c.yaml"), filtered=True, quick=True)
    assert nemo_ext("stats", "--config", recipe(sets, FORMS["tarred, lhotse"][0])).startswith("# 25 utterances")


def test_a_shar_that_lacks_every_file_of_a_shard_is_refused(nemo_ext, sets):
    for file in sets.glob("shar/*.000001.*"):
        file.unlink()
    section = FORMS["Shar audio"][0]
    assert "cuts.000001" in nemo_ext("stats", "--config", recipe(sets, section), status=2)
    with pytest.raises(InputError, match=r"cuts\.000001"):
        validate(section)
    for file in sets.glob("shar/*.000000.*"):  # what is left is what lhotse writes with `shard_offset=2`
        file.unlink()
    assert "begins at shard 2" in nemo_ext("stats", "--config", "c.yaml", stream="err")


def test_an_emptied_file_of_cuts_is_refused_with_no_other_field_to_count_against(nemo_ext, sets):
    for tar in sets.glob("shar/*.tar"):
        tar.unlink()
    (sets / "shar/cuts.000002.jsonl.gz").write_bytes(b"")
    assert "cuts.000002" in nemo_ext("stats", "shar", "--config", recipe(sets, {}), status=2)


def test_two_files_for_one_shard_are_named(sets):
    (sets / "shar/cuts.000002.jsonl").write_text("")
    with pytest.raises(InputError, match=r"cuts\.000002\.jsonl and .*cuts\.000002\.jsonl\.gz are the same shard"):
        shards.check_numbers(shards.shar_fields(sets / "shar"))


def test_shars_merged_into_one_folder_may_repeat_their_numbers_as_in_lhotse(nemo_ext, sets):
    for file in list(sets.glob("shar/*")):
        field, number, suffix = file.name.split(".", 2)
        file.rename(file.with_name(f"{field}.{'ab'[int(number) // 2]}.{int(number) % 2:06d}.{suffix}"))
    expected, config = len(list(CutSet.from_shar(in_dir="shar"))), recipe(sets, {})
    assert nemo_ext("stats", "shar", "--config", config).startswith(f"# {expected} utterances")
    (sets / "shar/recording.b.000001.tar").unlink()
    assert "3 shards of recording, and 4 of cuts" in nemo_ext("stats", "shar", "--config", config, status=2)


@pytest.mark.parametrize("use_lhotse", [False, True])
def test_rows_that_a_filter_drops_are_no_shortfall(nemo_ext, sets, use_lhotse):
    rows = read_entries(sets / "tarred/members.json")
    write_entries(sets / "tarred/members.json", [*rows, rows[0] | {"audio_filepath": "absent.wav", "duration": 99}])
    limit = sorted(row["duration"] for row in rows)[-3] + 1e-4
    section = TARRED | {"is_tarred": True, "use_lhotse": use_lhotse, "max_duration": limit}
    assert nemo_ext("stats", "--config", recipe(sets, section)).startswith("# 22 utterances")
    assert validate(section)[0]["val_loss"] > 0


def test_a_fit_is_refused_before_its_first_step(sets, corpus):
    trainer = make_trainer(1, [ExactEvaluation()], check_val_every_n_epoch=5, max_epochs=5)
    sections = {"train_ds": data(corpus, 2), "validation_ds": data(corpus, 4) | FORMS["tarred"][0]}
    with damaged(sets / "tarred/audio_2.tar", "cut where a member ends", 0), pytest.raises(InputError, match="audio_2"):
        trainer.fit(build_model("ctc", trainer, **sections))
    assert trainer.global_step == 0


@pytest.mark.parametrize("limit", [1.0, 2])
def test_a_recording_that_lhotse_cannot_decode_is_named(nemo_ext, sets, corpus, limit):
    (sets / "flac").mkdir()
    cuts = CutSet(LazyNeMoIterator(str(corpus))).to_eager()
    cuts.to_shar("flac", {"recording": "flac"}, shard_size=24)
    with tarfile.open(shard := sets / "flac/recording.000000.tar") as archive:
        member = archive.getmembers()[2]
    with shard.open("r+b") as file:
        file.seek(member.offset_data + member.size // 2)
        file.write(bytes(member.size // 2))
    section, name = {"shar_path": "flac", "use_lhotse": True}, list(read_manifest(corpus))[1].audio.stem
    assert f"{name} of flac/cuts.000000" in nemo_ext("stats", "--config", recipe(sets, section), status=2)
    with pytest.raises(InputError, match=f"{name} of flac/cuts.000000"):
        validate(section, limit_val_batches=limit)
