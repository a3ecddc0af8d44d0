"""Whole jobs: real `Trainer.fit` steps and `transcribe`, stock against the switch, on the same batches."""

import copy
import functools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from nemo.collections.asr.models import ASRModel
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

from nemo_ext.cli.bench.job.data import SAMPLE_RATE, VOCABULARY
from nemo_ext.cli.bench.job.models import build_model
from nemo_ext.cli.measuring.memory import format_peak, peak_extra_bytes
from nemo_ext.cli.measuring.report import table
from nemo_ext.cli.measuring.step_meter import StepMeter
from nemo_ext.cli.measuring.timing import Spread, interleave
from nemo_ext.switch.accelerate import accelerate
from nemo_ext.switch.callbacks import Accelerate
from nemo_ext.switch.free_loss import free_loss
from nemo_ext.training.manifests.manifest import read_manifest

_HEADS = {"ctc": "CTC", "hybrid": "Hybrid TDT and CTC"}
_BUCKETS = 8


@dataclass(frozen=True)
class Setting:
    layers: int
    width: int
    batch_size: int
    rounds: int
    device: torch.device


@dataclass(frozen=True)
class JobResult:
    """Seconds are for one batch. `padding` is a share of the samples."""

    job: str
    padding: float
    stock_seconds: Spread
    our_seconds: Spread
    speed_up: Spread
    stock_peak_bytes: int | None
    our_peak_bytes: int | None

    @classmethod
    def of(cls, job: str, padding: float, seconds: Sequence[list[float]], peaks: Sequence[int | None]) -> "JobResult":
        stock, ours = seconds
        return cls(job, padding, Spread.of(stock), Spread.of(ours), Spread.of_ratio(stock, ours), *peaks)


def measure_training(head: str, manifest: Path, setting: Setting, *, lhotse: bool) -> JobResult:
    """The two take turns, one batch a round. The batches are drawn once from NeMo's loader, so no wait is timed."""
    stock, ours = (build_model(head, layers=setting.layers, width=setting.width) for _ in range(2))
    batches = _typical_batches(stock, manifest, setting, lhotse)

    def fit(model: ASRModel, chosen: list[Any], meter: StepMeter, accumulated: int = 1) -> StepMeter:
        callbacks = [meter] if model is stock else [Accelerate(front_end=True, spec_augment=True, encoder=True), meter]
        trainer = _trainer(callbacks, setting.device, accumulate_grad_batches=accumulated)
        model.set_trainer(trainer)
        with free_loss(model) if model is stock and head == "hybrid" else nullcontext():
            trainer.fit(model.train(), DataLoader(copy.deepcopy(chosen), batch_size=None))  # type: ignore[arg-type]
        return meter

    # A short batch first compiles the kernels and allocates the gradients, which are no activations. These passes
    # also warm the allocator, so the larger comes last.
    warm_up = [_shortest_rows(batches[0]), batches[0]]
    our_peak, stock_peak = (fit(model, warm_up, StepMeter(memory_step=1), 2).peak_bytes for model in (ours, stock))
    # The first step of a `fit` allocates the optimizer's state and starts cold, so the second is timed.
    rounds = [[fit(model, [batch, batch], StepMeter()).seconds[1] for model in (stock, ours)] for batch in batches]
    name = _HEADS[head] + (", on lhotse's buckets" if lhotse else "")
    return JobResult.of(name, _padding(batches), list(map(list, zip(*rounds, strict=True))), (stock_peak, our_peak))


def measure_transcribing(manifest: Path, setting: Setting) -> JobResult:
    """One batch of files through the CTC model's `transcribe`, reading and decoding included."""
    stock, ours = (build_model("ctc", layers=setting.layers, width=setting.width).to(setting.device) for _ in range(2))
    accelerate(ours, modules=["front_end", "encoder"])
    utterances = list(read_manifest(manifest))[: setting.batch_size]
    files, durations = [str(each.audio) for each in utterances], [each.duration for each in utterances]
    calls = {
        name: functools.partial(model.eval().transcribe, files, batch_size=len(files), verbose=False)
        for name, model in (("stock", stock), ("ours", ours))
    }
    calls["ours"]()
    our_peak, stock_peak = (peak_extra_bytes(calls[name], setting.device) for name in ("ours", "stock"))
    seconds = interleave(calls, rounds=setting.rounds, warmup=0, device=setting.device)
    padding = 1 - sum(durations) / (len(durations) * max(durations))
    return JobResult.of("Transcribing, CTC", padding, list(seconds.values()), (stock_peak, our_peak))


def describe(results: Sequence[JobResult]) -> str:
    header = ("Job", "Padding", "Stock, s", "Switch, s", "Speed-up", "Stock's peak", "Switch's peak", "Of stock's")
    return table(header, [list(_cells(result)) for result in results])


def _cells(result: JobResult) -> Iterator[str]:
    stock_peak, our_peak = result.stock_peak_bytes, result.our_peak_bytes
    yield from (result.job, f"{result.padding:.0%}")
    yield from (f"{result.stock_seconds.median:.2f}", f"{result.our_seconds.median:.2f}", result.speed_up.format("×"))
    yield from (format_peak(stock_peak), format_peak(our_peak))
    yield f"{our_peak / stock_peak:.2f}" if our_peak and stock_peak else ""


def _typical_batches(model: ASRModel, manifest: Path, setting: Setting, lhotse: bool) -> list[Any]:
    """The `rounds` batches of an epoch whose padding is nearest its median, since a few must stand for all."""
    options = {"manifest_filepath": str(manifest), "sample_rate": SAMPLE_RATE, "labels": VOCABULARY, "parser": "base"}
    options |= {"batch_size": setting.batch_size, "shuffle": True, "num_workers": 0, "drop_last": True}
    if lhotse:
        options |= {"use_lhotse": True, "use_bucketing": True, "num_buckets": _BUCKETS, "concurrent_bucketing": False}
        options |= {"force_finite": True, "seed": 0, "shard_seed": 0}
    pl.seed_everything(0, verbose=False)
    model.setup_training_data(OmegaConf.create(options))
    batches = [tuple(batch) for batch in model.train_dataloader()]
    median = Spread.of([_padding([batch]) for batch in batches]).median
    return sorted(batches, key=lambda batch: abs(_padding([batch]) - median))[: setting.rounds]


def _padding(batches: list[Any]) -> float:
    return 1 - sum(int(lengths.sum()) for _, lengths, *_ in batches) / sum(audio.numel() for audio, *_ in batches)


def _shortest_rows(batch: Any) -> Any:
    audio, samples, tokens, token_counts = batch
    rows = samples.argsort()[:2]
    return (
        audio[rows, : samples[rows].max()],
        samples[rows],
        tokens[rows, : token_counts[rows].max()],
        token_counts[rows],
    )


def _trainer(callbacks: list[Any], device: torch.device, **options: Any) -> pl.Trainer:
    return pl.Trainer(
        accelerator=device.type,
        devices=[device.index or 0] if device.type == "cuda" else 1,
        precision="bf16-mixed" if device.type == "cuda" else "32-true",
        callbacks=callbacks,
        max_epochs=1,
        limit_val_batches=0,
        log_every_n_steps=100,  # NeMo decodes for its training WER on these steps only.
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **options,
    )
