"""Changing SpecAugment's strength as training goes on."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer

from nemo_ext.asr.spec_augment import FastSpecAugment
from nemo_ext.checks import check_share, is_whole
from nemo_ext.errors import InputError
from nemo_ext.ops.masks.sampler import MaskSampler
from nemo_ext.switch.yaml_callback import YamlCallback


class SpecAugmentSchedule(YamlCallback):
    """Scale the widths and warps of `FastSpecAugment` by a strength that follows the optimizer step.

    The strength is a function of `trainer.global_step` alone, so a resumed run continues it with nothing stored.

    Args:
        steps: rising optimizer steps.
        strengths: the strength at each, from 0 to 1. It is linear between them and constant outside.

    Example:
        Trainer(callbacks=[SpecAugmentSchedule(steps=[0, 5000], strengths=[0, 1])]).fit(model)
    """

    def __init__(self, steps: Sequence[int], strengths: Sequence[float]) -> None:
        if not (isinstance(steps, Sequence) and isinstance(strengths, Sequence) and 0 < len(steps) == len(strengths)):
            raise InputError("give steps and strengths as two lists of one length, such as [0, 5000] and [0, 1].")
        self.steps, self.strengths = list(steps), list(strengths)
        are_whole = all(is_whole(step) for step in self.steps)
        if not are_whole or any(later <= earlier for earlier, later in itertools.pairwise(self.steps)):
            raise InputError(f"steps={self.steps} is not valid; give whole numbers in rising order.")
        for strength in self.strengths:
            check_share("strengths", strength)
        self._samplers: list[MaskSampler] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._samplers = [module.sampler for module in pl_module.modules() if isinstance(module, FastSpecAugment)]
        if not self._samplers:
            raise InputError(
                "SpecAugmentSchedule found no FastSpecAugment; set model.spec_augment._target_ to "
                "nemo.collections.ext.FastSpecAugment or add the FastFrontEnd callback."
            )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._set_strength(float(np.interp(trainer.global_step, self.steps, self.strengths)))

    def on_fit_end(self, *_: Any, **__: Any) -> None:
        self._set_strength(1.0)
        self._samplers = []

    # A failed run calls only `on_exception`, and one that NeMo's `max_time_per_run` ends calls only `teardown`.
    on_exception = teardown = on_fit_end

    def _set_strength(self, strength: float) -> None:
        for sampler in self._samplers:
            sampler.strength = strength
