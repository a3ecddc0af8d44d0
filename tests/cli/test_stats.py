import dataclasses

import librosa
import numpy as np
import pytest
import soundfile
import torch
import yaml
from nemo.collections.asr.data.audio_to_text import AudioToCharDataset
from nemo.collections.asr.models import ASRModel

from nemo_ext.formats.manifest import Utterance, read_manifest, write_manifest
from tests.support.parity import featurize, stock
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


def test_the_output_may_not_replace_an_input(nemo_ext, corpus):
    assert "would replace an input" in nemo_ext("stats", corpus, "--config", RECIPE, "-o", corpus, status=2)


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
