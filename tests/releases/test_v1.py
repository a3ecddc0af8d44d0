"""What release 1 stored still opens, and what was written against it still runs."""

import argparse
import importlib
import inspect
import json
import pickle
import pkgutil
import random
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from nemo.collections.asr.models import ASRModel, EncDecCTCModel
from nemo.collections.asr.modules import AudioToMelSpectrogramPreprocessor, SpectrogramAugmentation

import nemo_ext
from nemo_ext import cli
from nemo_ext.cli.main import add_commands
from tests.releases.scenes import (
    AUGMENTATION,
    SeenBatches,
    asr_config,
    bucketed_trainer,
    command_lines,
    dialogue_batch,
    parameters,
)
from tests.support.signals import noise

FILES = Path(__file__).with_name("v1")
EXPECTED, SURFACE = (json.loads((FILES / name).read_text()) for name in ("expected.json", "surface.json"))
AUDIO = {"input_signal": noise(2, 8000), "length": torch.tensor([8000, 5000])}


def stored_weights(name):
    with tarfile.open(FILES / name) as archive:
        return torch.load(archive.extractfile("./model_weights.ckpt"))


def assert_has_the_augmentation(module):
    settings = vars(module.sampler.settings) | {"mask_value": module.mask_value}
    assert {name: settings[name] for name in AUGMENTATION} == AUGMENTATION
    features = noise(4, 16, 200)
    assert not module(input_spec=features, length=torch.full((4,), 200)).equal(features)


def test_an_asr_model_restores_with_its_weights_and_augmentation():
    model = ASRModel.restore_from(FILES / "asr.nemo")
    torch.testing.assert_close(model.state_dict(), stored_weights("asr.nemo"), atol=0, rtol=0)
    assert type(model.preprocessor) is nemo_ext.FusedMelPreprocessor
    assert_has_the_augmentation(model.spec_augmentation)


def test_a_bucketed_run_resumes_at_its_batch(corpus):
    seen = SeenBatches()
    trainer = bucketed_trainer(seen)
    trainer.fit(EncDecCTCModel(asr_config(corpus), trainer), ckpt_path=FILES / "bucketing.ckpt")
    assert seen.lengths == EXPECTED["batches_after_checkpoint"]


def test_pickled_modules_work_as_before():
    modules = pickle.loads((FILES / "modules.pickle").read_bytes())
    stock = AudioToMelSpectrogramPreprocessor(features=16).eval()
    torch.testing.assert_close(modules["preprocessor"].eval()(**AUDIO), stock(**AUDIO), atol=2e-3, rtol=0)

    features, lengths = noise(2, 16, 50), torch.tensor([50, 50])
    torch.testing.assert_close(modules["normalizer"](input_signal=features, length=lengths)[0], (features - 1) / 2)
    legacy = SpectrogramAugmentation(2, 2, rng=random.Random(7), use_vectorized_spec_augment=False)
    masked = modules["legacy_spec_augment"](input_spec=features, length=lengths)
    assert masked.equal(legacy(input_spec=features.clone(), length=lengths))
    assert_has_the_augmentation(modules["spec_augment"])
    assert list(modules["prefetcher"]) == [1, 2, 3]


def test_a_statistics_file_normalizes_by_its_values():
    block = yaml.safe_load((FILES / "statistics.yaml").read_text())
    mean, deviation = (torch.tensor(block["normalize"][key])[:, None] for key in ("fixed_mean", "fixed_std"))
    raw, _ = AudioToMelSpectrogramPreprocessor(features=16, normalize=None).eval()(**AUDIO)
    features, lengths = nemo_ext.FusedMelPreprocessor(features=16, **block).eval()(**AUDIO)
    frames = lengths.min()
    torch.testing.assert_close(features[..., :frames], ((raw - mean) / deviation)[..., :frames], atol=2e-3, rtol=0)


def test_a_multi_turn_model_restores_and_still_hears_the_user(monkeypatch):
    monkeypatch.chdir(FILES)  # where its codec is
    model = nemo_ext.OffloadedEasyMagpieTTSModel.restore_from("multi_turn.nemo").eval()
    torch.testing.assert_close(model.state_dict(), stored_weights("multi_turn.nemo"), atol=0, rtol=0)
    loss = model.training_step(dialogue_batch(), 0)
    assert loss.item() == pytest.approx(EXPECTED["multi_turn_loss"], rel=1e-5)


@pytest.mark.parametrize("name", SURFACE["names"])
def test_a_public_name_takes_the_same_arguments(name):
    signature = inspect.signature(getattr(nemo_ext, name))
    before, now = SURFACE["names"][name], parameters(signature)
    by_position = [each for each in before if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(by_position)] == by_position
    assert [each for each in before if each not in now] == []
    signature.bind(**{each[0]: None for each in before if not each[1].startswith("VAR")})  # nothing new is required
    if inspect.isclass(getattr(nemo_ext, name)) and name != "Prefetcher":
        assert getattr(importlib.import_module("nemo.collections.ext"), name) is getattr(nemo_ext, name)


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_a_command_takes_the_same_flags(command):
    add_commands(parser := argparse.ArgumentParser(), cli)
    now = dict(command_lines(parser))[command]
    for argument, choices in SURFACE["commands"][command].items():
        assert set(choices) <= set(now[argument])


@pytest.mark.parametrize(
    "name",
    [
        "tts.model:OffloadedEasyMagpieTTSModel",
        "tts.conversation_dataset:ConversationDataset",
        "data.prefetcher:_StatefulPrefetcher",
        "callbacks.from_environment:callbacks_from_environment",
        "cli.main:main",
    ],
)
def test_a_name_in_pickles_or_installed_metadata_resolves(name):
    assert callable(pkgutil.resolve_name(f"nemo_ext.{name}"))


@pytest.mark.parametrize("operator", ["log_mel", "normalize", "apply_masks", "draw_masks"])
def test_an_operator_in_compiled_graphs_resolves(operator):
    nemo_ext.FusedMelPreprocessor(), nemo_ext.FastSpecAugment()
    assert getattr(torch.ops.nemo_ext, operator).default.name() == f"nemo_ext::{operator}"
