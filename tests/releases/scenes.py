"""What writing a release's files and opening them again share."""

import argparse

import lightning.pytorch as pl
import torch
from omegaconf import OmegaConf

from nemo_ext import LengthBucketing
from tests.support.tiny_asr import _CTC_DECODER, _FRONT, data, make_trainer
from tests.support.tiny_emtts import make_batch, with_user_turns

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


def asr_config(manifest=None):
    ours = {
        "preprocessor": {"_target_": "nemo.collections.ext.FusedMelPreprocessor", "backend": "auto"},
        "spec_augment": {"_target_": "nemo.collections.ext.FastSpecAugment", **AUGMENTATION},
        "decoder": _CTC_DECODER,
    }
    return OmegaConf.merge(_FRONT, ours, {"train_ds": data(manifest, 4)} if manifest else {})


class SeenBatches(pl.Callback):
    def __init__(self):
        self.lengths = []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.lengths.append(batch[1].tolist())


def bucketed_trainer(*callbacks):
    return make_trainer(1, [LengthBucketing(), *callbacks], max_epochs=2)


def dialogue_batch():
    return with_user_turns(make_batch()) | {"agent_mask": (torch.arange(12) >= 5).expand(2, -1)}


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
