import gzip
import io
import os
import signal
import tarfile
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import yaml
from nemo.collections.asr.models import ASRModel
from nemo.collections.asr.modules import AudioToMelSpectrogramPreprocessor, SpectrogramAugmentation

from nemo_ext import FastSpecAugment, FusedMelPreprocessor
from nemo_ext.cli.convert.checkpoints import convert
from nemo_ext.cli.formats.archives import read_config
from nemo_ext.cli.main import main
from tests.support.small_model import small_model

FAST = {
    "preprocessor": "nemo.collections.ext.FusedMelPreprocessor",
    "spec_augment": "nemo.collections.ext.FastSpecAugment",
}
WEIGHTS = b"cos\nsystem\nnot a pickle that anyone should load" * 200


def archive(path, config, weights=WEIGHTS):
    members = {
        "./model_config.yaml": config and yaml.safe_dump(config).encode(),
        "./ü_vocab.txt": b"a\r\nb",
        "./model_weights.ckpt": weights,
    }
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            if content:
                header = tarfile.TarInfo(name)
                header.size = len(content)
                tar.addfile(header, io.BytesIO(content))
    return path


def contents(path):
    with tarfile.open(path) as tar:
        return {
            member.name: tar.extractfile(member).read()
            for member in tar
            if member.isfile() and "config" not in member.name
        }


@pytest.mark.parametrize("gzipped", [False, True])
def test_a_real_model_goes_to_stock_and_back_with_only_its_config_changed(tmp_path, gzipped):
    ours, stock, back = (tmp_path / f"{name}.nemo" for name in ("ours", "stock", "back"))
    model = small_model(
        "+model.preprocessor.backend=numba", "+model.spec_augment={legacy_mode:true,inplace:true,probability:1.0}"
    )
    model.save_to(ours)
    if gzipped:
        ours.write_bytes(gzip.compress(ours.read_bytes()))
    assert main(["convert", str(ours), str(stock), "--to", "stock"]) == 0
    assert main(["convert", str(stock), str(back), "--to", "fast"]) == 0
    assert contents(ours) == contents(stock) == contents(back)
    assert stock.read_bytes().startswith(b"\x1f\x8b") == gzipped

    restored = ASRModel.restore_from(stock)
    assert (type(restored.preprocessor), type(restored.spec_augmentation)) == (
        AudioToMelSpectrogramPreprocessor,
        SpectrogramAugmentation,
    )
    assert not restored.spec_augmentation.spec_augment.use_vectorized_code
    restored = ASRModel.restore_from(back)
    assert (type(restored.preprocessor), type(restored.spec_augmentation)) == (FusedMelPreprocessor, FastSpecAugment)
    assert restored.spec_augmentation.sampler.settings.legacy_mode
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_other_values_nested_modules_and_old_spellings_survive(tmp_path):
    old = {
        "cls": "nemo.collections.asr.modules.audio_preprocessing.SpectrogramAugmentation",
        "params": {"time_masks": 2},
    }
    rest = {"labels": ["y", "n", "no", "1", " ", "ж", "${x}"], "lr": 1e-5, "unset": "???"}
    source = archive(tmp_path / "in.nemo", {"branches": [{"spec_augment": old}], **rest})
    assert convert(source, source, "fast")
    assert read_config(source) == {"branches": [{"spec_augment": old | {"cls": FAST["spec_augment"]}}], **rest}
    assert not convert(source, source, "fast")


@pytest.mark.parametrize(
    ("key", "options", "named"),
    [
        (
            "spec_augment",
            {"sampling": "balanced", "time_warp": 5},
            "spec_augment.sampling='balanced', spec_augment.time_warp=5",
        ),
        ("spec_augment", {"probability": 0.5}, "spec_augment.probability"),
        ("spec_augment", {"time_mask_rate": 0.04}, "spec_augment.time_mask_rate"),
        ("spec_augment", {"mask_value": "mean"}, "spec_augment.mask_value"),
        ("spec_augment", {"legacy_mode": True, "rng": 42}, "spec_augment.rng"),
        ("preprocessor", {"window": None}, "preprocessor.window"),
        ("preprocessor", {"pad_to": "max"}, "preprocessor.pad_to"),
        ("preprocessor", {"nb_augmentation_prob": 0.5, "rng": 1}, "preprocessor.rng"),
        ("preprocessor", {"_target_": "nemo.collections.ext.FusedNormalizer"}, "FusedNormalizer"),
    ],
)
def test_what_stock_cannot_reproduce_is_refused_by_name(tmp_path, capsys, key, options, named):
    source = archive(tmp_path / "in.nemo", {key: {"_target_": FAST[key], **options}})
    assert main(["convert", str(source), str(tmp_path / "out.nemo"), "--to", "stock"]) == 2
    assert named in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def end_of_members(path):
    with tarfile.open(path) as tar:
        tar.getmembers()
        return tar.offset


def header(name, size, kind=tarfile.REGTYPE, **pax_headers):
    member = tarfile.TarInfo(name)
    member.size, member.type, member.pax_headers = size, kind, pax_headers
    return member.tobuf()


def sparse_header(size):
    return header("holes", 0, **{"GNU.sparse.map": f"{size},0", "GNU.sparse.size": str(size)})


DAMAGE = {
    "empty": lambda path: b"",
    "text": lambda path: b"not an archive\n" * 100,
    "cut in the weights": lambda path: path.read_bytes()[:6000],
    "cut between members": lambda path: path.read_bytes()[:1024],
    "cut after the weights": lambda path: path.read_bytes()[: end_of_members(path)],
    "bad header": lambda path: path.read_bytes().replace(b"model_weights", b"model_weighty"),
    "cut gzip": lambda path: gzip.compress(path.read_bytes())[:-4],
    "bad gzip checksum": lambda path: gzip.compress(path.read_bytes())[:-8] + bytes(8),
    "a sparse member of 1 TiB": lambda path: sparse_header(1 << 40) + path.read_bytes(),
    "a gzip bomb": lambda path: gzip.compress(header("zeros", 300 << 20)),
    "a vast index": lambda path: gzip.compress(header("empty", 0) * 20_000) * 200,
    "a vast name": lambda path: (
        gzip.compress(header("x", 1 << 30, tarfile.XHDTYPE)) + gzip.compress(bytes(1 << 20)) * 1024
    ),
    "no config": lambda path: archive(path, None).read_bytes(),
    "no weights": lambda path: archive(path, {"a": 1}, None).read_bytes(),
    "a list for a config": lambda path: archive(path, [1]).read_bytes(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_foreign_file_is_named_and_the_old_output_kept(tmp_path, capsys, monkeypatch, damage):
    if damage == "a vast index":
        monkeypatch.setattr("nemo_ext.cli.formats.budget._SECONDS", 0.5)  # it would use up any budget
    source, output = archive(tmp_path / "in.nemo", {"a": 1}), tmp_path / "out.nemo"
    source.write_bytes(DAMAGE[damage](source))
    output.write_text("precious")
    assert main(["convert", str(source), str(output), "--to", "fast"]) == 2
    error = capsys.readouterr().err
    assert str(source) in error and ("unpacks to more" in error) == damage.startswith(("a sparse", "a gzip", "a vast"))
    assert output.read_text() == "precious" and len(list(tmp_path.iterdir())) == 2


def test_unzipping_many_small_weights_spends_none_of_the_budget(tmp_path, monkeypatch):
    source = archive(tmp_path / "in.nemo", {"a": 1})
    weights = gzip.compress(header("model_weights/piece", 1 << 20) + bytes(1 << 20))
    source.write_bytes(weights * 50 + gzip.compress(source.read_bytes()))
    unzipped, seek = [0], gzip.GzipFile.seek

    def slow_seek(stream, *place):  # a second for each MiB, on the budget's clock
        start = seek(stream, 0, os.SEEK_CUR)
        unzipped[0] += (end := seek(stream, *place)) - start
        if signal.getitimer(signal.ITIMER_PROF)[1]:
            signal.raise_signal(signal.SIGPROF)
        return end

    monkeypatch.setattr(gzip.GzipFile, "seek", slow_seek)
    monkeypatch.setattr(time, "thread_time", lambda: unzipped[0] / (1 << 20))
    assert read_config(source) == {"a": 1}


def test_the_changes_are_listed_and_a_pipe_gets_the_archive(tmp_path, capsys):
    source = archive(tmp_path / "in.nemo", {"masks": {"_target_": FAST["spec_augment"], "inplace": True}})
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit((tmp_path / "pipe").read_bytes)
        assert main(["convert", str(source), str(tmp_path / "pipe"), "--to", "stock"]) == 0
    assert main(["convert", str(source), str(source), "--to", "stock"]) == 0
    assert received.result() == source.read_bytes()
    assert capsys.readouterr().out.splitlines()[1:] == [
        f"  masks._target_: {FAST['spec_augment']} -> nemo.collections.asr.modules.SpectrogramAugmentation",
        "  masks.inplace: dropped",
    ]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_memory_does_not_grow_with_the_weights(tmp_path, pack):
    source = archive(tmp_path / "in.nemo", {"a": 1}, bytes(64 << 20))
    source.write_bytes(pack(source.read_bytes()))
    tracemalloc.start()
    try:
        convert(source, tmp_path / "out.nemo", "fast")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
