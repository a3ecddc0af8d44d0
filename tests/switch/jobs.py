"""Short runs of tiny models, and what the switch said of them."""

import re

from nemo_ext.replacements import REPLACEMENTS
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
    return {each.feature for each in REPLACEMENTS if type(getattr(model, each.attribute, None)) is each.our_class()}
