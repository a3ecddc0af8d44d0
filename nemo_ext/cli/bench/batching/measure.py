"""Training a small Conformer with each way of batching."""

import functools
import itertools
import math
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from nemo.collections.asr.models import EncDecCTCModel

from nemo_ext.cli.bench.batching.model import small_recipe, utterances_of
from nemo_ext.cli.measuring.report import table
from nemo_ext.cli.measuring.timing import Spread
from nemo_ext.errors import InputError
from nemo_ext.ops.devices import now
from nemo_ext.training.bucketing.batch_plan import BatchPlan
from nemo_ext.training.bucketing.callback import LengthBucketing
from nemo_ext.training.manifests.manifest import write_manifest

LABELS = {
    "longest": "Padded to the longest",
    "default": "NeMo's default",
    "size": "LengthBucketing, batch size",
    "duration": "LengthBucketing, batch_duration",
}
_HELD_OUT_EVERY = 10


@dataclass(frozen=True)
class TrainingResult:
    epoch_seconds: list[float]
    padding: float
    held_out_loss: float


def measure(
    manifest: Path | None,
    *,
    batchings: Sequence[str],
    seeds: int,
    epochs: int,
    batch_size: int,
    max_duration: float,
    gradient_clip: float,
    device: torch.device,
) -> dict[str, list[TrainingResult]]:
    """One run for each way and seed. The ways take turns, and start from the same weights for a seed."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        utterances = [each for each in utterances_of(manifest, folder) if each.duration <= max_duration]
        if len(utterances) < _HELD_OUT_EVERY:
            raise InputError(
                f"{manifest} has {len(utterances)} utterances of at most {max_duration} s, and the benchmark needs "
                f"{_HELD_OUT_EVERY}; give a larger manifest or --max-duration."
            )
        train = [each for index, each in enumerate(utterances) if index % _HELD_OUT_EVERY]
        recipe = small_recipe(
            write_manifest(folder / "train.json", train),
            write_manifest(folder / "held_out.json", utterances[::_HELD_OUT_EVERY]),
        )
        recipe.trainer.gradient_clip_val = gradient_clip
        recipe.model.train_ds.batch_size = batch_size
        recipe.model.validation_ds.batch_size = 1  # Where stock's mean is exact.
        longest = round(max(each.duration for each in train) * recipe.model.sample_rate)
        batch_duration = _duration_with_equal_steps([each.duration for each in train], batch_size)
        bucketing: dict[str, dict[str, Any]] = {"size": {}, "duration": {"batch_duration": batch_duration}}
        runs: dict[str, list[TrainingResult]] = {batching: [] for batching in batchings}
        for seed, batching in itertools.product(range(seeds), batchings):
            callbacks = [LengthBucketing(**bucketing[batching])] if batching in bucketing else []
            pad_to = longest if batching == "longest" else None
            run = _train(recipe, callbacks, pad_to, seed=seed, epochs=epochs, device=device)
            print(
                f"Seed {seed}, {LABELS[batching]}: {sum(run.epoch_seconds):.0f} s, loss {run.held_out_loss:.2f}",
                file=sys.stderr,
            )
            runs[batching].append(run)
        return runs


def describe(runs: Mapping[str, Sequence[TrainingResult]]) -> str:
    def seconds(batching: str) -> list[float]:
        return [epoch for run in runs[batching] for epoch in run.epoch_seconds]

    rows = [
        [
            LABELS[batching],
            Spread.of(seconds(batching)).format(" s"),
            Spread.of_ratio(seconds(batching), seconds("default")).format(),
            f"{statistics.fmean(run.padding for run in its_runs):.1%}",
            Spread.of([run.held_out_loss for run in its_runs]).format(),
        ]
        for batching, its_runs in runs.items()
    ]
    header = ["Batches", "Epoch (quartiles)", "Time against the default", "Padding", "Held-out loss (quartiles)"]
    return table(header, rows)


def _duration_with_equal_steps(durations: Sequence[float], batch_size: int) -> float:
    """A `batch_duration` that takes no more optimizer steps than `batch_size` does, and hardly fewer."""
    seconds = batch_size * statistics.fmean(durations)
    while len(BatchPlan(durations, batch_duration=seconds)) > math.ceil(len(durations) / batch_size):
        seconds *= 1.01
    return seconds


def _train(
    recipe: Any, callbacks: Sequence[pl.Callback], pad_to: int | None, *, seed: int, epochs: int, device: torch.device
) -> TrainingResult:
    pl.seed_everything(seed, verbose=False)
    meter = _Meter(device)
    trainer = pl.Trainer(
        accelerator=device.type,
        devices=[device.index or 0] if device.type == "cuda" else 1,
        max_epochs=epochs,
        gradient_clip_val=recipe.trainer.gradient_clip_val,
        callbacks=[meter, *callbacks],
        check_val_every_n_epoch=epochs + 1,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = EncDecCTCModel(recipe.model.copy(), trainer)
    if pad_to is not None:
        loader = model.train_dataloader()
        loader.collate_fn = functools.partial(_padded_to, pad_to, loader.collate_fn)
    trainer.fit(model)
    (metrics,) = trainer.validate(model, verbose=False)
    return TrainingResult(meter.epoch_seconds, 1 - float(meter.real_samples) / meter.samples, metrics["val_loss"])


def _padded_to(length: int, collate: Callable[[Any], Any], rows: Any) -> Any:
    audio, *rest = collate(rows)
    return torch.nn.functional.pad(audio, (0, max(0, length - audio.shape[1]))), *rest


class _Meter(pl.Callback):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.epoch_seconds: list[float] = []
        self.samples = self.real_samples = 0

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._started = now(self._device)

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, _: int) -> None:
        self.samples += batch[0].numel()
        self.real_samples += batch[1].sum()

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.epoch_seconds.append(now(self._device) - self._started)
