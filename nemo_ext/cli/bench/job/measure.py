"""Whole jobs: real `Trainer.fit` steps and `transcribe`, stock against the switch, on the same batches."""

import copy
import statistics
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from nemo.collections.asr.models import ASRModel
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

from nemo_ext.cli.bench.harness import warm_allocator
from nemo_ext.cli.bench.job.workload import SAMPLE_RATE, VOCABULARY, build_model, write_utterances
from nemo_ext.cli.measuring.memory import compare_peaks, summarize_bytes
from nemo_ext.cli.measuring.report import COMPARISON, Report, Row
from nemo_ext.cli.measuring.timing import compare, summarize, take_turns
from nemo_ext.cli.measuring.trainer import StepMeter, bare_trainer
from nemo_ext.switch.accelerate import accelerate
from nemo_ext.switch.callbacks import Accelerate
from nemo_ext.switch.free_loss import free_loss
from nemo_ext.training.manifests.manifest import read_manifest

_CONTENDERS = ("stock", "ours")
_HEADS = {"ctc": "CTC", "hybrid": "Hybrid TDT and CTC"}
_BATCHES_IN_THE_EPOCH, _BUCKETS = 24, 8
_LOGGING_INTERVAL = 100  # NeMo decodes for its training WER on these steps only.
_COLUMNS = {"Job": "{job}", "Padding": "{padding:.0%}", **COMPARISON}


def measure(args: Namespace, report: Report) -> None:
    report.say(
        f"FastConformer, {args.layers} layers of width {args.width} (Large has 17 of 512); batch {args.batch_size} of "
        f"{'recorded' if args.manifest else 'synthesised'} speech; {args.rounds} rounds."
    )
    with tempfile.TemporaryDirectory() as folder:
        batches = max(_BATCHES_IN_THE_EPOCH, 2 * args.rounds)
        manifest = write_utterances(Path(folder), args.manifest, batches * args.batch_size)

        def build(job: str) -> _Training | _Transcription:
            return _Transcription(manifest, args) if job == "transcribe" else _Training(job, manifest, args)

        # Each job is built twice, since all the models at once would take too much memory.
        peaks = {job: build(job).peaks() for job in args.jobs}
        warm_allocator(report)
        report.table("jobs", _COLUMNS, (build(job).times() | peaks[job] for job in args.jobs))


class _Training:
    """One batch a round. The batches are drawn from NeMo's loader beforehand, so no wait for it is timed."""

    def __init__(self, job: str, manifest: Path, args: Namespace) -> None:
        self._head, _, lhotse = job.partition("-")
        self._title, self._device = _HEADS[self._head] + (", on lhotse's buckets" if lhotse else ""), args.device
        self._models = {name: build_model(self._head, layers=args.layers, width=args.width) for name in _CONTENDERS}
        self._batches = _typical_batches(self._models["stock"], manifest, args, lhotse=bool(lhotse))

    def peaks(self) -> Row:
        # A short batch comes first, to compile the kernels and to allocate the gradients, which are not activations.
        batches = [_shortest_rows(self._batches[0]), self._batches[0]]
        meters = {name: self._fit(name, batches, StepMeter(memory_step=1), accumulated=2) for name in _CONTENDERS}
        return summarize_bytes("peak", {name: meter.peak_bytes for name, meter in meters.items()})

    def times(self) -> Row:
        def time_next(name: str, batches: Iterator[Any]) -> float:
            # The first step of a `fit` allocates the optimizer's state and starts cold, so the second is timed.
            return self._fit(name, [next(batches)] * 2, StepMeter()).seconds[1]

        turns = {name: partial(time_next, name, iter([self._batches[0], *self._batches])) for name in _CONTENDERS}
        seconds = take_turns(turns, rounds=len(self._batches), warmup=1)
        return {"job": self._title, "padding": _padding(self._batches)} | summarize(seconds)

    def _fit(self, name: str, batches: Any, meter: StepMeter, accumulated: int = 1) -> StepMeter:
        # The switch's own timing runs stock's modules once, and would do so within the step that we time.
        switch = [Accelerate(front_end=True, spec_augment=True, encoder=True, timing=False)] if name == "ours" else []
        trainer = bare_trainer(
            self._device,
            [*switch, meter],
            precision="bf16-mixed" if self._device.type == "cuda" else "32-true",
            accumulate_grad_batches=accumulated,
            limit_val_batches=0,
            log_every_n_steps=_LOGGING_INTERVAL,
        )
        (model := self._models[name]).set_trainer(trainer)
        with free_loss(model) if name == "stock" and self._head == "hybrid" else nullcontext():
            trainer.fit(model.train(), DataLoader(copy.deepcopy(batches), batch_size=None))
        return meter


class _Transcription:
    """One batch of files through the CTC model's `transcribe`, reading and decoding included."""

    def __init__(self, manifest: Path, args: Namespace) -> None:
        models = {
            name: build_model("ctc", layers=args.layers, width=args.width).to(args.device) for name in _CONTENDERS
        }
        accelerate(models["ours"], modules=["front_end", "encoder"])
        utterances = list(read_manifest(manifest))[: args.batch_size]
        files, durations = [str(each.audio) for each in utterances], [each.duration for each in utterances]
        self._args, self._padding = args, 1 - statistics.fmean(durations) / max(durations)
        self._calls = {
            name: partial(model.eval().transcribe, files, batch_size=len(files), verbose=False)
            for name, model in models.items()
        }

    def peaks(self) -> Row:
        self._calls["ours"]()  # compiles the kernels
        return compare_peaks(self._calls, self._args.device)

    def times(self) -> Row:
        row = {"job": "Transcribing, CTC", "padding": self._padding}
        return row | compare(self._calls, self._args.device, rounds=self._args.rounds, warmup=1)


def _typical_batches(model: ASRModel, manifest: Path, args: Namespace, *, lhotse: bool) -> list[Any]:
    """The batches of an epoch whose padding is nearest its median, since a few must stand for all."""
    options = {"manifest_filepath": str(manifest), "sample_rate": SAMPLE_RATE, "labels": VOCABULARY, "parser": "base"}
    options |= {"batch_size": args.batch_size, "shuffle": True, "num_workers": 0, "drop_last": True}
    if lhotse:
        options |= {"use_lhotse": True, "use_bucketing": True, "num_buckets": _BUCKETS, "concurrent_bucketing": False}
        options |= {"force_finite": True, "seed": 0, "shard_seed": 0}
    pl.seed_everything(0, verbose=False)
    model.setup_training_data(OmegaConf.create(options))
    batches = [tuple(batch) for batch in model.train_dataloader()]
    median = statistics.median(_padding([batch]) for batch in batches)
    return sorted(batches, key=lambda batch: abs(_padding([batch]) - median))[: args.rounds]


def _padding(batches: list[Any]) -> float:
    return 1 - sum(int(lengths.sum()) for _, lengths, *_ in batches) / sum(audio.numel() for audio, *_ in batches)


def _shortest_rows(batch: Any) -> Any:
    audio, samples, tokens, token_counts = (each[batch[1].argsort()[:2]] for each in batch)
    return audio[:, : samples.max()].contiguous(), samples, tokens[:, : token_counts.max()].contiguous(), token_counts
