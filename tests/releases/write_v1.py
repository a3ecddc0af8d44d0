"""How `v1/` was written: run in an empty folder, with a checkout of commit 66e4a62 first on PYTHONPATH.

Its imports are that commit's. The files are never written again; a later format gets a folder of its own.
"""

import argparse
import inspect
import json
import pickle
from pathlib import Path

import lightning.pytorch as pl
import torch
from nemo.collections.asr.models import EncDecCTCModel
from nemo_ext.data.synthetic_speech import write_corpus
from nemo_ext.tts.toy.models import tiny_recipe, write_models
from omegaconf import OmegaConf

import nemo_ext
from nemo_ext import cli
from nemo_ext.cli.main import add_commands, main
from tests.releases.scenes import (
    AUGMENTATION,
    SeenBatches,
    asr_config,
    bucketed_trainer,
    command_lines,
    dialogue_batch,
    parameters,
)


def save_at_step_8(trainer, *_):
    if trainer.global_step == 8:
        trainer.save_checkpoint("bucketing.ckpt")


def write_asr(expected):
    write_corpus("digits.json", 24)
    pl.seed_everything(0)
    EncDecCTCModel(asr_config()).save_to("asr.nemo")

    seen = SeenBatches()
    saver = pl.callbacks.LambdaCallback(on_train_batch_end=save_at_step_8)
    trainer = bucketed_trainer(seen, saver)
    trainer.fit(EncDecCTCModel(asr_config("digits.json"), trainer))
    expected["batches_after_checkpoint"] = seen.lengths[8:]
    main(["stats", "digits.json", "--config", "asr.nemo", "-o", "statistics.yaml"])


def write_pickles():
    modules = {
        "preprocessor": nemo_ext.FusedMelPreprocessor(features=16),
        "normalizer": nemo_ext.FusedNormalizer(normalize={"fixed_mean": [1.0] * 16, "fixed_std": [2.0] * 16}),
        "spec_augment": nemo_ext.FastSpecAugment(**AUGMENTATION),
        "legacy_spec_augment": nemo_ext.FastSpecAugment(2, 2, legacy_mode=True, rng=7),
        "prefetcher": nemo_ext.Prefetcher([1, 2, 3], "cpu", depth=3),
    }
    modules["preprocessor"](input_signal=torch.ones(1, 800), length=torch.tensor([800]))
    Path("modules.pickle").write_bytes(pickle.dumps(modules))


def write_multi_turn(expected):
    torch.manual_seed(0)
    write_models(Path("toy"))
    recipe = tiny_recipe(Path("toy"))
    recipe.assets = "toy"
    config = OmegaConf.create(OmegaConf.to_container(recipe.model, resolve=True))
    del config.train_ds, config.validation_ds
    model = nemo_ext.OffloadedEasyMagpieTTSModel(config).eval()
    model.save_to("multi_turn.nemo")
    expected["multi_turn_loss"] = model.training_step(dialogue_batch(), 0).item()


def public_surface():
    add_commands(parser := argparse.ArgumentParser(), cli)
    names = {name: parameters(inspect.signature(getattr(nemo_ext, name))) for name in nemo_ext.__all__}
    return {"names": names, "commands": dict(command_lines(parser))}


if __name__ == "__main__":
    results = {}
    write_asr(results)
    write_pickles()
    write_multi_turn(results)
    Path("expected.json").write_text(json.dumps(results) + "\n")
    Path("surface.json").write_text(json.dumps(public_surface(), indent=1) + "\n")
