"""Short runs of tiny models, and what the switch said of them."""

import os
import re
from contextlib import contextmanager
from unittest import mock

import torch
from nemo.collections.asr import modules

from nemo_ext.asr.encoder import packed_pass
from nemo_ext.replacements import REPLACEMENTS
from nemo_ext.switch import first_call
from nemo_ext.switch.guard import Swappable
from tests.support.logs import nemo_log
from tests.support.small_model import Losses
from tests.support.tiny_asr import build_model, data, make_trainer

MASKS = {"_target_": "nemo.collections.asr.modules.SpectrogramAugmentation", "freq_masks": 1, "freq_width": 4}


def model_of(family, corpus, trainer=None, loader=None, **options):
    return build_model(family, trainer, train_ds=data(corpus, 4, **loader or {}), **{"spec_augment": MASKS, **options})


def fit(model, *callbacks, checkpoint=None, **options):
    """The losses, and the log."""
    trainer = make_trainer(1, [*callbacks, losses := Losses()], **{"max_steps": 3, "limit_val_batches": 0, **options})
    model.set_trainer(trainer)
    with nemo_log() as lines:
        trainer.fit(model, ckpt_path=checkpoint)
    return losses.values, "\n".join(lines)


def verdicts(log):
    """Each feature's `on`, or the reason why it was skipped."""
    assert log.count("nemo_ext:\n") == 1
    rows = re.findall(r"^ +(\w+) +(on|skipped) *(.*)$", log, re.M)
    return {feature: state if state == "on" else reason for feature, state, reason in rows}


def turned_on(log):
    return {feature for feature, verdict in verdicts(log).items() if verdict == "on"}


def our_modules(model):
    return {each.feature for each in REPLACEMENTS if isinstance(getattr(model, each.attribute, None), each.our_class())}


@contextmanager
def the_variable(value="1"):
    """As if it had been set before NeMo was imported."""
    hooked = [each.stock_class() for each in REPLACEMENTS]
    first_call.hook_asr_modules(modules)
    try:
        with mock.patch.dict(os.environ, NEMO_EXT=value):
            yield
    finally:
        for kind in hooked:
            del kind.__call__


@contextmanager
def the_variable_for_tts(value="1"):
    from nemo.collections.tts.models import easy_magpietts, easy_magpietts_inference

    kinds = easy_magpietts.EasyMagpieTTSModel, easy_magpietts_inference.EasyMagpieTTSInferenceModel
    before = [(kind, name, method) for kind in kinds for name, method in vars(kind).items()]
    for module in (easy_magpietts, easy_magpietts_inference):
        first_call.hook_tts_model(module)
    try:
        with mock.patch.dict(os.environ, NEMO_EXT=value):
            yield
    finally:
        for kind, name, method in before:
            if vars(kind)[name] is not method:
                setattr(kind, name, method)


@contextmanager
def packed_passes():
    """The encoders that ran packed, once for each pass. A check's copies are stock's class, and are left out."""
    encoders, encode = [], packed_pass.encode

    def counted(encoder, *args, **kwargs):
        encoders.extend([encoder] if isinstance(encoder, Swappable) else [])
        return encode(encoder, *args, **kwargs)

    with mock.patch.object(packed_pass, "encode", counted):
        yield encoders


def batch_of(seed=0):
    """Ragged audio and transcripts, as a loader gives them."""
    generator, lengths = torch.Generator().manual_seed(seed), torch.tensor([9600, 5100, 3300])
    audio = 0.1 * torch.randn(3, 9600, generator=generator) * (torch.arange(9600) < lengths[:, None])
    return audio, lengths, torch.randint(1, 3, (3, 2), generator=generator), torch.tensor([2, 2, 1])


def train_by_hand(model, steps=2, before_step=lambda step: None):
    """The losses of NeMo's `training_step` with no Trainer running, as OOMptimizer calls it."""
    model.set_trainer(make_trainer())
    optimizer, losses = model.train().setup_optimization()[0], []
    model.log = model.log_dict = lambda *_, **__: None
    try:
        for step in range(steps):
            before_step(step)
            torch.manual_seed(step)
            optimizer.zero_grad()
            (loss := model.training_step(batch_of(step), step)["loss"]).backward()
            optimizer.step()
            losses.append(loss.item())
    finally:
        del model.log, model.log_dict
    return losses


def as_if_built_by(kind, model):
    """NeMo binds `training_step` to the instance as it builds a model, which also stops it being copied."""
    model.__class__ = kind
    for module in model.modules():
        vars(module).pop("training_step", None)
    return model


def on_stock_and_switched(script):
    """What `script()` returns on stock and under the variable, and the log of the second."""
    expected = script()
    with the_variable(), nemo_log() as lines:
        return expected, script(), "\n".join(lines)
