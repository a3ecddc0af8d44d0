"""What release 1 stored still opens, and the arguments and flags that its docs showed are still accepted."""

import argparse
import inspect
import json
import pickle
import random
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import LambdaCallback
from nemo.collections.asr.models import ASRModel
from nemo.collections.asr.modules import AudioToMelSpectrogramPreprocessor, SpectrogramAugmentation

import nemo_ext
from nemo_ext import cli
from nemo_ext.cli.main import add_commands
from tests.releases.scenes import dialogue_batch
from tests.support.signals import noise
from tests.support.tiny_asr import build_model, data, make_trainer

FILES = Path(__file__).with_name("v1")
EXPECTED, SURFACE = (json.loads((FILES / name).read_text()) for name in ("expected.json", "surface.json"))
AUDIO = {"input_signal": noise(2, 8000), "length": torch.tensor([8000, 5000])}
AUGMENTATION = {
    "freq_masks": 2,
    "time_masks": 3,
    "freq_width": 4,
    "time_width": 0.1,
    "mask_value": "mean",
    "sampling": "balanced",
    "max_masked_share": 0.5,
    "time_mask_rate": 0.04,
    "probability": 0.9,
    "time_warp": 3,
}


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
    lengths = []
    spy = LambdaCallback(on_train_batch_start=lambda trainer, model, batch, index: lengths.append(batch[1].tolist()))
    trainer = make_trainer(1, [nemo_ext.LengthBucketing(), spy], max_epochs=2)
    trainer.fit(build_model("ctc", trainer, train_ds=data(corpus, 4)), ckpt_path=FILES / "bucketing.ckpt")
    assert lengths == EXPECTED["batches_after_checkpoint"]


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


def parameters(signature):
    return [[each.name, each.kind.name, repr(each.default)] for each in signature.parameters.values()]


def command_lines(parser, name="nemo-ext"):
    """Each command's name, with its positional arguments and flags, and the choices of each."""
    arguments = {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, subparser in action.choices.items():
                yield from command_lines(subparser, f"{name} {word}")
        else:
            arguments |= {spelling: list(action.choices or []) for spelling in action.option_strings or [action.dest]}
    yield name, arguments


@pytest.mark.parametrize("name", SURFACE["names"])
def test_a_public_name_takes_the_same_arguments(name):
    signature = inspect.signature(getattr(nemo_ext, name))
    before, now = SURFACE["names"][name], parameters(signature)
    by_position = [each for each in before if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(by_position)] == by_position
    assert [each for each in before if each not in now] == []
    signature.bind(**{each[0]: None for each in before if not each[1].startswith("VAR")})  # nothing new is required


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_a_command_takes_the_same_flags(command):
    add_commands(parser := argparse.ArgumentParser(), cli)
    now = dict(command_lines(parser))[command]
    for argument, choices in SURFACE["commands"][command].items():
        assert set(choices) <= set(now[argument])
