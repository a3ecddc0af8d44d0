"""Training a job for a few steps under each set-up, on the same batches."""

import copy
import itertools
from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import LambdaCallback
from nemo.collections.asr.losses.rnnt import RNNTLoss
from nemo.utils.trainer_utils import resolve_trainer_cfg
from omegaconf import OmegaConf
from torch import Tensor

from nemo_ext.cli.audio import load_audio, name_of, valid_features
from nemo_ext.cli.measuring.trainer import bare_trainer
from nemo_ext.cli.profile.job import Job
from nemo_ext.cli.profile.replay import Inspection, NotFiniteError, Replay
from nemo_ext.cli.profile.results import BUCKETING, PREFETCH, TRAINER_KEYS, Profile, Setup
from nemo_ext.cli.profile.rounds import Swaps, run_rounds
from nemo_ext.cli.profile.step_clock import OPTIMIZER, TRAINING_PHASES, WER, StepClock, TimedSteps
from nemo_ext.errors import InputError
from nemo_ext.progress import progress
from nemo_ext.quiet_nemo import explained
from nemo_ext.replacements import REPLACEMENTS
from nemo_ext.switch.free_loss import free_loss
from nemo_ext.switch.optimizer import fused_updates, unfused_reason
from nemo_ext.training.bucketing.callback import LengthBucketing
from nemo_ext.training.prefetch.callback import Prefetch

_LIGHTNINGS_LOGGING_INTERVAL = 50
_FREE_LOSS = (
    "On a CPU, stock's RNN-T loss is a Python loop and its TDT loss raises, which says nothing about a GPU. So stock's "
    "transducer loss is free of charge here, while the fused joint pays for its own. For a GPU's gain, profile on one."
)


def profile_training(job: Job, *, steps: int, rounds: int) -> Profile:
    runner = _Runner(job, steps)
    not_tried = dict(runner.swaps.unsupported)
    if runner.device.type == "cpu" and not job.train_ds.get("num_workers"):
        not_tried[PREFETCH] = "with num_workers=0 and no GPU there is nothing to move to the background"
    if not job.sample or job.train_ds.get("use_lhotse"):
        not_tried[BUCKETING] = "it serves plain manifest loaders; lhotse buckets by itself with use_bucketing=true"
    elif job.train_ds.get("use_semi_sorted_batching"):
        not_tried[BUCKETING] = "the recipe sorts its batches already"

    runner.run([], Inspection(), steps=1)  # a mistake in the recipe shows here, before any module of ours has run
    if reason := unfused_reason(job.model.trainer.optimizers[0]):
        not_tried[OPTIMIZER] = reason
    features = [*runner.swaps.ours, *(each for each in (OPTIMIZER, PREFETCH, BUCKETING) if each not in not_tried)]
    runner.run(list(runner.swaps.ours), steps=1)  # compiles our kernels
    setups = run_rounds(features, rehearse=runner.rehearse, run=runner.run, rounds=rounds, device=runner.device)

    notes = [_FREE_LOSS] if runner.frees_loss else []
    if "joint" in setups:
        notes.append('The fused joint computes its loss itself, so that time is under "decoder and joint".')
    notes += runner.swaps.feature_difference(runner.first_audio, runner.device)
    return Profile(setups, TRAINING_PHASES, runner.device, not_tried, notes, runner.frees_loss, runner.precision)


class _Runner:
    def __init__(self, job: Job, steps: int) -> None:
        self._job, model = job, job.model
        with explained(f"Lightning cannot use the trainer section of {job.origin}", "correct it with an override"):
            trainer = self._trainer([], steps)
        self.device, self.precision = trainer.strategy.root_device, str(trainer.precision)
        self.frees_loss = self.device.type == "cpu" and isinstance(getattr(model, "loss", None), RNNTLoss)
        self.first_audio: dict[str, Tensor] = {}
        model.set_trainer(trainer)
        with explained(f"NeMo cannot load {job.speech.name}", "check it, and the options in model.train_ds"):
            pl.seed_everything(0, verbose=False)
            model.setup_training_data(OmegaConf.create(copy.deepcopy(job.train_ds)))
            loader = model.train_dataloader()
            self._batches = [] if loader is None else list(itertools.islice(loader, steps))
        if not self._batches:
            raise InputError(f"{job.speech.name} gives no whole batch; add speech, or lower the batch size.")
        self.swaps = Swaps(model, REPLACEMENTS)

    def run(self, features: list[str], *others: pl.Callback, steps: int | None = None) -> TimedSteps:
        job, model = self._job, self._job.model
        clock = StepClock(self.device)
        replay = Replay(clock, None if BUCKETING in features else self._batches)
        ours = [kind() for name, kind in ((PREFETCH, Prefetch), (BUCKETING, LengthBucketing)) if name in features]
        steps, setup = steps or len(self._batches), f"with {features[-1]}" if features else "as stock"
        with ExitStack() as stack:
            bar = stack.enter_context(progress(None, f"Training {setup}", total=steps, unit="step", leave=False))

            def fuse(trainer: pl.Trainer, _: Any) -> None:
                if OPTIMIZER in features:
                    stack.enter_context(fused_updates(trainer.optimizers[0]))

            hooks = LambdaCallback(on_fit_start=fuse, on_train_batch_end=lambda *_: bar.update())
            trainer = self._trainer([replay, *others, *ours, hooks], steps)
            pl.seed_everything(0, verbose=False)
            model.set_trainer(trainer)
            stack.enter_context(explained(f"cannot train {job.origin} {setup}", "check the recipe and its batch size"))
            stack.enter_context(self.swaps.using(features))
            if self.frees_loss and "joint" not in features:
                stack.enter_context(free_loss(model))
            stack.enter_context(clock.watching(model))
            stack.enter_context(replay.feeding(model))
            try:
                trainer.fit(model.train())
            except NotFiniteError:
                raise self._name_the_recording() from None
        model.zero_grad()
        return self._as_in_a_long_run(clock.result)

    def rehearse(self, features: list[str], setup: Setup) -> None:
        self.run(features, inspection := Inspection())
        setup.kept_bytes, self.first_audio = inspection.kept_bytes, self.first_audio or inspection.first_audio

    def _as_in_a_long_run(self, timed: TimedSteps) -> TimedSteps:
        """Scale decoding and the update to how often the recipe does them.

        A profiled run decodes once and updates at every step, so that even a few steps time both.
        """
        options = self._job.trainer
        timed.seconds[WER] *= timed.steps / (options.get("log_every_n_steps") or _LIGHTNINGS_LOGGING_INTERVAL)
        timed.seconds[OPTIMIZER] /= options.get("accumulate_grad_batches") or 1
        return timed

    def _name_the_recording(self) -> InputError:
        job = self._job
        preprocessor = job.model.preprocessor.to("cpu", torch.float32)
        for utterance in job.sample:
            audio = load_audio(utterance, job.sample_rate, job.train_ds.get("channel_selector"))
            valid_features(preprocessor, audio, name_of(utterance))
        return InputError(f"{job.speech.name} gives features that are not finite; `nemo-ext stats` names the file.")

    def _trainer(self, callbacks: list[pl.Callback], steps: int) -> pl.Trainer:
        options: Any = {key: value for key, value in self._job.trainer.items() if key in TRAINER_KEYS}
        return bare_trainer(
            None,
            callbacks,
            **resolve_trainer_cfg(OmegaConf.create(options)),
            max_epochs=steps,  # a loader that draws its batches afresh may end sooner than it did when recorded
            max_steps=steps,
            limit_train_batches=steps,
            limit_val_batches=0,
        )
