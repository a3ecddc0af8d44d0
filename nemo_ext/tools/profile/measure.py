"""Training a job for a few steps under each set-up, in turn."""

import copy
import functools
from dataclasses import dataclass, field

import lightning.pytorch as pl
import torch
from nemo.utils.trainer_utils import resolve_trainer_cfg
from omegaconf import OmegaConf
from tqdm import tqdm

from nemo_ext.callbacks.length_bucketing import LengthBucketing
from nemo_ext.callbacks.prefetch import Prefetch
from nemo_ext.errors import InputError
from nemo_ext.measuring.memory import peak_extra_bytes
from nemo_ext.measuring.timing import Spread
from nemo_ext.ops.normalize.options import ALL_FEATURES, PER_FEATURE, kind_of
from nemo_ext.tools.profile.job import Job
from nemo_ext.tools.profile.step_clock import StepClock, TimedSteps

STOCK, FRONT_END, BUCKETING, PREFETCH = "Stock", "Fast front end", "+ LengthBucketing", "+ Prefetch"


@dataclass
class SetupTimings:
    """A set-up's passes, one a round. Each set-up keeps the features of those before it."""

    passes: list[TimedSteps] = field(default_factory=list)
    peak_bytes: int | None = None

    def gain_over(self, other: "SetupTimings") -> Spread:
        return Spread.of_ratio([each.cost for each in other.passes], [each.cost for each in self.passes])

    def total(self, attribute: str) -> int:
        return sum(getattr(each, attribute) for each in self.passes)

    def seconds(self, *phases: str) -> float:
        return sum(each.seconds[phase] for each in self.passes for phase in phases)

    @property
    def padding_share(self) -> float:
        return 1 - self.total("real_samples") / self.total("padded_samples")


@dataclass
class Profile:
    runs: dict[str, SetupTimings]
    not_tried: dict[str, str]
    device: torch.device
    sample_rate: int
    feature_differences: dict[str, float]


def measure(job: Job, *, steps: int, rounds: int) -> Profile:
    device = _trainer(job, [], steps).strategy.root_device
    not_tried = {}
    if not job.has_plain_manifest:
        not_tried[BUCKETING] = "it serves plain manifest loaders; lhotse buckets by itself with use_bucketing=true"
    if device.type == "cpu" and not job.train_ds.get("num_workers"):
        not_tried[PREFETCH] = "with num_workers=0 and no GPU there is nothing to move to the background"
    runs = {name: SetupTimings() for name in (STOCK, FRONT_END, BUCKETING, PREFETCH) if name not in not_tried}

    def train(name: str, limit: int = steps) -> StepClock:
        return _train(job, list(runs)[: list(runs).index(name) + 1], limit)

    with tqdm(total=(rounds + 1) * len(runs), desc="Profiling", unit="run", leave=False) as progress:
        train(FRONT_END, 1)  # compiles our kernels
        audio = train(STOCK, 1).first_audio
        # Measuring memory empties the allocator, so those passes are not timed, and warm up the rest.
        for name, run in runs.items():
            job.model.zero_grad()
            run.peak_bytes = peak_extra_bytes(functools.partial(train, name), device)
            progress.update()
        for _ in range(rounds):
            for name, run in runs.items():
                run.passes.append(train(name).result)
                progress.update()

    stock, fast = (job.modules["preprocessor"][side].to(device, torch.float32).eval() for side in ("stock", "fast"))
    differences = {}
    for name, setting in {"normalized": stock.featurizer.normalize, "raw": None}.items():
        if name == "raw" or kind_of(setting) in (PER_FEATURE, ALL_FEATURES):
            stock.featurizer.normalize = fast.featurizer.normalize = setting
            expected = stock(**audio)[0]
            differences[name] = float((fast(**audio)[0][..., : expected.shape[2]] - expected).abs().max())
    return Profile(runs, not_tried, device, fast.featurizer.sample_rate, differences)


def _train(job: Job, features: list[str], steps: int) -> StepClock:
    for name, versions in job.modules.items():
        setattr(job.model, name, versions["fast" if FRONT_END in features else "stock"])
    clock = StepClock()
    extras = [callback() for name, callback in ((BUCKETING, LengthBucketing), (PREFETCH, Prefetch)) if name in features]
    trainer = _trainer(job, [clock, *extras], steps)
    pl.seed_everything(0, verbose=False)
    job.model.set_trainer(trainer)
    job.model.setup_training_data(copy.deepcopy(job.train_ds))
    trainer.fit(job.model.train())
    if not clock.result.real_samples:
        raise InputError("no audio reached the preprocessor; model.train_ds must give at least one whole batch.")
    return clock


def _trainer(job: Job, callbacks: list[pl.Callback], steps: int) -> pl.Trainer:
    return pl.Trainer(
        **resolve_trainer_cfg(OmegaConf.create(job.trainer)),
        callbacks=callbacks,
        devices=1,
        max_epochs=1,
        max_steps=steps,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
