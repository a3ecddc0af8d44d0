import dataclasses
import json
import os
import shutil
import tarfile

import librosa
import numpy as np
import pytest
import soundfile
import torch
import yaml
from lhotse import CutSet
from nemo.collections.asr.data.audio_to_text import AudioToCharDataset
from nemo.collections.asr.models import ASRModel
from nemo.collections.common.data.lhotse.nemo_adapters import LazyNeMoIterator

from nemo_ext.training.manifests.manifest import Utterance, read_manifest, write_manifest
from tests.support.parity import ASR, featurize, stock
from tests.support.processes import python
from tests.support.signals import padded, speech
from tests.support.small_model import RECIPE, small_model


def as_nemo_loads(manifest):
    dataset = AudioToCharDataset(str(manifest), labels=list("abc"), sample_rate=16000, channel_selector="average")
    return [dataset[index][0] for index in range(len(dataset))]


def valid_frames(preprocessor, rows):
    features, lengths = featurize(preprocessor, *padded(rows))
    return torch.cat([row[:, :length] for row, length in zip(features, lengths, strict=True)], dim=1).double()


def assert_statistics_of(manifest, text):
    deviation, mean = torch.std_mean(valid_frames(stock(normalize=None), as_nemo_loads(manifest)), dim=1)
    block = yaml.safe_load(text)["normalize"]
    assert block["fixed_mean"] == pytest.approx(mean.tolist(), abs=2e-5)
    assert block["fixed_std"] == pytest.approx(deviation.tolist(), abs=2e-5)


@pytest.mark.slow
def test_standard_output_is_the_block_and_matches_float64_over_stocks_features(corpus):
    assert_statistics_of(corpus, python("-m", "nemo_ext", "stats", corpus, "--config", RECIPE).stdout)


def test_the_result_does_not_depend_on_the_workers(nemo_ext, corpus):
    assert len({nemo_ext("stats", corpus, "--config", RECIPE, "--workers", workers) for workers in (1, 5)}) == 1


def test_other_rates_stereo_flac_mp3_and_offsets_load_as_in_nemo(nemo_ext, tmp_path):
    samples, utterances = speech()[0][0].numpy(), []
    for name, rate in {"a.flac": 8000, "b.mp3": 44100, "c.wav": 22050}.items():
        mono = librosa.resample(samples, orig_sr=16000, target_sr=rate)
        soundfile.write(tmp_path / name, np.stack([mono, 0.3 * mono[::-1]], axis=1) if rate > 8000 else mono, rate)
        utterances.append(Utterance(tmp_path / name, 0.6, "a", offset=0.2))
    manifest = write_manifest(tmp_path / "m.json", utterances)
    assert_statistics_of(manifest, nemo_ext("stats", manifest, "--config", RECIPE))


@pytest.mark.slow
def test_the_block_travels_in_a_nemo_file_and_standardizes_the_corpus(nemo_ext, corpus, tmp_path):
    small_model().save_to(tmp_path / "model.nemo")
    nemo_ext("stats", corpus, "--config", tmp_path / "model.nemo", "-o", tmp_path / "stats.yaml")
    block = yaml.safe_load((tmp_path / "stats.yaml").read_text())["normalize"]
    values = ",".join(f"{key}:{value}" for key, value in block.items())
    small_model("~model.preprocessor.normalize", f"+model.preprocessor.normalize={{{values}}}").save_to(
        tmp_path / "model.nemo"
    )
    frames = valid_frames(ASRModel.restore_from(tmp_path / "model.nemo").preprocessor.eval(), as_nemo_loads(corpus))
    assert frames.mean(1).abs().max() < 1e-4 and (frames.std(1) - 1).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("changes", "cause"), [({"audio": RECIPE}, "use WAV, FLAC"), ({"offset": 99.0}, "before offset 99")]
)
def test_unloadable_audio_names_its_line_and_leaves_no_output(nemo_ext, corpus, tmp_path, changes, cause):
    first, second, *_ = read_manifest(corpus)
    manifest = write_manifest(tmp_path / "m.json", [first, dataclasses.replace(second, **changes)])
    error = nemo_ext("stats", manifest, "--config", RECIPE, "-o", tmp_path / "stats.yaml", status=2)
    assert "m.json, line 2: cannot load" in error and cause in error
    assert list(tmp_path.iterdir()) == [manifest]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("model:\n\tpreprocessor: 1", "line 2: not valid YAML"),
        ("a: 1\na: 2", "duplicate key"),
        ("[1]", "no `model` or `preprocessor` section"),
        ("model: {encoder: {}}", "no model.preprocessor"),
        ("model: {preprocessor: 3}", "must be a mapping"),
        ("preprocessor: {features: '???'}", "Missing mandatory value"),
        ("preprocessor: {features: '${nowhere}'}", "nowhere"),
        ("preprocessor: {feature: 80}", "no option feature"),
        ("preprocessor: {n_fft: 64}", "n_fft=64 is shorter"),
        (
            "preprocessor: {_target_: nemo.collections.asr.modules.AudioToMFCCPreprocessor}",
            "needs FusedMelPreprocessor",
        ),
        ("defaults: [absent]", "absent"),
        ("preprocessor: {backend: triton}", "model.preprocessor.backend=auto"),
        ("preprocessor: {features: [80]}", "features"),
    ],
)
def test_a_bad_config_is_refused_by_name(nemo_ext, corpus, tmp_path, config, cause):
    (tmp_path / "c.yaml").write_text(config)
    error = nemo_ext("stats", corpus, "--config", tmp_path / "c.yaml", status=2)
    assert "c.yaml" in error and cause in error


@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        ("rate: 16000\r\npreprocessor:\r\n  sample_rate: ${rate}\r\n  features: 7\r\n".encode("utf-16"), []),
        (b"defaults: [base, _self_]\nmodel: {preprocessor: {features: 7}}", []),
        (b"model: {preprocessor: {features: 80}}", ["model.preprocessor.features=7"]),
    ],
)
def test_bare_configs_defaults_lists_and_overrides_are_followed(nemo_ext, corpus, tmp_path, config, overrides):
    (tmp_path / "base.yaml").write_text("model: {preprocessor: {features: 80, dither: 1e-5}}")
    (tmp_path / "c.yaml").write_bytes(config)
    output = nemo_ext("stats", corpus, "--config", tmp_path / "c.yaml", *overrides)
    assert len(yaml.safe_load(output)["normalize"]["fixed_mean"]) == 7


@pytest.fixture(scope="module")
def sets(corpus, tmp_path_factory):
    """Four utterances in each of the forms that NeMo trains on."""
    folder = tmp_path_factory.mktemp("sets")
    utterances = list(read_manifest(corpus))[:4]
    write_manifest(folder / "all.json", utterances)
    (folder / "tarred/sharded_manifests").mkdir(parents=True)
    for shard in (0, 1):
        write_manifest(folder / f"m_{shard}.json", utterances[shard::2])
        with tarfile.open(folder / f"tarred/audio_{shard}.tar", "w") as archive:
            for each in utterances[shard::2]:
                archive.add(each.audio, each.audio.name)
                entry = {"audio_filepath": each.audio.name, "duration": each.duration, "shard_id": shard}
                for name in ("tarred_audio_manifest.json", f"sharded_manifests/manifest_{shard}.json"):
                    with (folder / "tarred" / name).open("a") as manifest:
                        print(json.dumps(entry | {"text": [{"str": "a", "lang": "en"}]}), file=manifest)
    cuts = CutSet(LazyNeMoIterator(str(folder / "all.json"))).to_eager()
    cuts.to_file(folder / "cuts.jsonl.gz")
    (folder / "shar").mkdir()
    cuts.to_shar(folder / "shar", {"recording": "wav"}, shard_size=2)
    return folder


SHARDS = {
    "manifest_filepath": "tarred/sharded_manifests/manifest__OP_0..1_CL_.json",
    "tarred_audio_filepaths": "tarred/audio__OP_0..1_CL_.tar",
}
BUCKETS = {
    "manifest_filepath": [[f"tarred/sharded_manifests/manifest_{shard}.json"] for shard in (0, 1)],
    "tarred_audio_filepaths": [[f"tarred/audio_{shard}.tar"] for shard in (0, 1)],
}
AUGMENTED = {"augmentor": {"gain": {"prob": 1.0}}, "perturb_speed": True, "noise_path": "gone.json"}
PARTS = [{"type": "nemo", "manifest_filepath": f"m_{shard}.json", "weight": 1 + 8 * shard} for shard in (0, 1)]
SOURCES = {
    "two manifests": (["m_0.json", "m_1.json"], {"max_duration": 0.1}),
    "a pattern": (["m__OP_0..1_CL_.json"], {"manifest_filepath": "???", "labels": "${.manifest_filepath}"}),
    "a manifest for lhotse": (["all.json"], {"use_lhotse": True}),
    "a tarred manifest": (["tarred/tarred_audio_manifest.json"], {}),
    "tarred shards for lhotse": ([SHARDS["manifest_filepath"]], {"use_lhotse": True}),
    "a Shar folder": (["shar"], {}),
    "cuts": (["cuts.jsonl.gz"], {}),
    "the recipe's manifests": ([], {"manifest_filepath": "m_0.json,m_1.json"}),
    "the recipe's shards": ([], SHARDS | {"is_tarred": True, "shard_manifests": True}),
    "the recipe's buckets": ([], BUCKETS | {"is_tarred": True, "bucketing_batch_size": 2, "bucketing_weights": [3, 1]}),
    "the recipe's shards for lhotse": ([], SHARDS | {"use_lhotse": True, "use_bucketing": True}),
    "the recipe's Shar": ([], {"use_lhotse": True, "shar_path": "shar"}),
    "the recipe's input_cfg": ([], {"use_lhotse": True, "input_cfg": PARTS}),
    "the recipe's multi_config": ([], {"use_lhotse": True, "multi_config": True, "a": PARTS[0], "b": PARTS[1]}),
}


def recipe_with(folder, train_ds):
    (folder / "c.yaml").write_text(yaml.safe_dump({"model": {"preprocessor": dict(ASR), "train_ds": train_ds}}))
    return folder / "c.yaml"


@pytest.mark.parametrize("source", SOURCES)
def test_every_form_of_a_set_gives_the_statistics_of_its_plain_manifest(nemo_ext, sets, tmp_path, monkeypatch, source):
    monkeypatch.chdir(sets)
    given, train_ds = SOURCES[source]
    output = nemo_ext("stats", *given, "--config", recipe_with(tmp_path, train_ds | AUGMENTED))
    assert output.startswith("# 4 utterances")
    assert_statistics_of(sets / "all.json", output)


@pytest.mark.parametrize("use_lhotse", [False, True])
def test_the_recipes_own_speech_passes_its_filters(nemo_ext, sets, tmp_path, use_lhotse):
    longest = max(each.duration for each in read_manifest(sets / "all.json"))
    train_ds = {"manifest_filepath": str(sets / "all.json"), "max_duration": longest - 0.01, "use_lhotse": use_lhotse}
    assert nemo_ext("stats", "--config", recipe_with(tmp_path, train_ds)).startswith("# 3 utterances")


@pytest.mark.parametrize("output", ["a.wav", "a hard link.wav", "a.txt", "m.json", "base.yaml"])
def test_the_output_may_not_replace_anything_that_is_read(nemo_ext, corpus, tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    os.link(shutil.copy(next(read_manifest(corpus)).audio, "a.wav"), "a hard link.wav")
    (tmp_path / "a.txt").write_text("one")
    (tmp_path / "m.json").write_text('{"audio_filepath": "a.wav", "duration": 1, "text_filepath": "a.txt"}')
    (tmp_path / "base.yaml").write_text("model: {preprocessor: {features: 8}}")
    (tmp_path / "c.yaml").write_text("defaults: [base]")
    assert "would replace an input" in nemo_ext("stats", "m.json", "--config", "c.yaml", "-o", output, status=2)


def test_audio_too_loud_for_float32_is_named_by_every_command(nemo_ext, tmp_path):
    soundfile.write(tmp_path / "loud.wav", 1e25 * speech()[0][0].numpy(), 16000, subtype="FLOAT")
    manifest = write_manifest(tmp_path / "m.json", [Utterance(tmp_path / "loud.wav", 1.0, "a")])
    for command, source, output in (("stats", manifest, "out.yaml"), ("preview", tmp_path / "loud.wav", "out.png")):
        error = nemo_ext(command, source, "--config", RECIPE, "-o", tmp_path / output, status=2)
        assert "loud.wav gives features that are not finite" in error and not (tmp_path / output).exists()
