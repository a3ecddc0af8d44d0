"""Training a small Conformer with each way of batching."""

import functools
import math
import statistics
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from nemo.collections.asr.models import EncDecCTCModel

from nemo_ext.cli.bench.batching import plans
from nemo_ext.cli.bench.harness import warm_allocator
from nemo_ext.cli.bench.small_conformer import small_recipe, utterances_of
from nemo_ext.cli.measuring.report import Report, Row
from nemo_ext.cli.measuring.timing import Spread, take_turns
from nemo_ext.cli.measuring.trainer import Stopwatch, bare_trainer
from nemo_ext.errors import InputError
from nemo_ext.training.bucketing.batch_plan import BatchPlan
from nemo_ext.training.bucketing.callback import LengthBucketing
from nemo_ext.training.manifests.manifest import write_manifest

_LABELS = {
    "longest": "Padded to the longest",
    "default": "NeMo's default",
    "size": "`LengthBucketing`",
    "duration": "with `batch_duration`",
}
_HELD_OUT_EVERY = 10
_COLUMNS = {
    "Batches": "{label}",
    "An epoch, s": "{seconds.median:s}",
    "Time ratio": "{time_ratio:.2f}",
    "Padding": "{padding:.1%}",
    "Held-out loss": "{held_out_loss:.1f}",
}


def measure(args: Namespace, report: Report) -> None:
    plans.measure(args.planned, report)
    warm_allocator(report)
    with tempfile.TemporaryDirectory() as folder:
        runs = _train_each_way(args, Path(folder))
    seconds = {way: [epoch for run in own for epoch in run["epoch_seconds"]] for way, own in runs.items()}
    rows = [
        {
            "way": way,
            "label": _LABELS[way],
            "seconds": Spread.of(seconds[way]),
            "time_ratio": None if way == "default" else Spread.of_ratio(seconds[way], seconds["default"]),
            "padding": statistics.fmean(run["padding"] for run in own),
            "held_out_loss": Spread.of([run["held_out_loss"] for run in own]),
            "runs": own,
        }
        for way, own in runs.items()
    ]
    report.say(f"Seeds: {args.seeds}; epochs: {args.epochs}; batch size: {args.batch_size}.")
    report.table("training", _COLUMNS, rows)


def _train_each_way(args: Namespace, folder: Path) -> dict[str, list[Row]]:
    """One run for each way and seed. The ways take turns, and start from the same weights for a seed."""
    utterances = [each for each in utterances_of(args.manifest, folder) if each.duration <= args.max_duration]
    if len(utterances) < _HELD_OUT_EVERY:
        raise InputError(
            f"{args.manifest or 'the synthetic speech'} has {len(utterances)} utterances of at most {args.max_duration}"
            f" s, and the benchmark needs {_HELD_OUT_EVERY}; give a larger manifest or --max-duration."
        )
    train = [each for index, each in enumerate(utterances) if index % _HELD_OUT_EVERY]
    recipe = small_recipe(
        write_manifest(folder / "train.json", train),
        write_manifest(folder / "held_out.json", utterances[::_HELD_OUT_EVERY]),
    )
    recipe.model.train_ds.batch_size = args.batch_size
    recipe.model.validation_ds.batch_size = 1  # With one row a batch, stock's mean loss is exact.
    durations = [each.duration for each in train]
    batch_duration = _duration_with_equal_steps(durations, args.batch_size)
    bucketing: dict[str, dict[str, Any]] = {"size": {}, "duration": {"batch_duration": batch_duration}}

    def run(way: str, seeds: Iterator[int]) -> Row:
        pl.seed_everything(seed := next(seeds), verbose=False)
        callbacks = [LengthBucketing(**bucketing[way])] if way in bucketing else []
        pad_to = round(max(durations) * recipe.model.sample_rate) if way == "longest" else None
        row = _train(recipe, callbacks, pad_to, args)
        print(
            f"Seed {seed}, {way}: {sum(row['epoch_seconds']):.0f} s, loss {row['held_out_loss']:.2f}", file=sys.stderr
        )
        return row

    runs = {way: functools.partial(run, way, iter(range(args.seeds))) for way in (*args.ways, "default")}
    return take_turns(runs, rounds=args.seeds)


def _duration_with_equal_steps(durations: Sequence[float], batch_size: int) -> float:
    """A `batch_duration` that takes no more optimizer steps than `batch_size` does, and hardly fewer."""
    seconds = batch_size * statistics.fmean(durations)
    while len(BatchPlan(durations, batch_duration=seconds)) > math.ceil(len(durations) / batch_size):
        seconds *= 1.01
    return seconds


def _train(recipe: Any, callbacks: Sequence[pl.Callback], pad_to: int | None, args: Namespace) -> Row:
    epochs, samples = Stopwatch("on_train_epoch_start", "on_train_epoch_end"), _SampleCounter()
    trainer = bare_trainer(
        args.device,
        [epochs, samples, *callbacks],
        max_epochs=args.epochs,
        gradient_clip_val=args.gradient_clip,
        check_val_every_n_epoch=args.epochs + 1,
    )
    model = EncDecCTCModel(recipe.model.copy(), trainer)
    if pad_to is not None:
        loader = model.train_dataloader()
        loader.collate_fn = functools.partial(_padded_to, pad_to, loader.collate_fn)
    trainer.fit(model)
    (metrics,) = trainer.validate(model, verbose=False)
    padding = 1 - float(samples.real) / samples.padded
    return {"epoch_seconds": epochs.seconds, "padding": padding, "held_out_loss": metrics["val_loss"]}


def _padded_to(length: int, collate: Callable[[Any], Any], rows: Any) -> Any:
    audio, *rest = collate(rows)
    return torch.nn.functional.pad(audio, (0, max(0, length - audio.shape[1]))), *rest


class _SampleCounter(pl.Callback):
    real = padded = 0

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, _: int) -> None:
        self.padded += batch[0].numel()
        self.real += batch[1].sum()
