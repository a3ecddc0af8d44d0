"""Whole jobs: real `Trainer.fit` steps and `transcribe`, stock against the switch, on the same batches."""

import copy
import statistics
import tempfile
from argparse import Namespace
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from nemo.collections.asr.models import ASRModel
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

from nemo_ext.cli.bench.job.workload import SAMPLE_RATE, VOCABULARY, build_model, write_utterances
from nemo_ext.cli.measuring.memory import compare_peaks, summarize_bytes
from nemo_ext.cli.measuring.report import Report, Row
from nemo_ext.cli.measuring.timing import compare, summarize, take_turns
from nemo_ext.cli.measuring.trainer import StepMeter, bare_trainer
from nemo_ext.switch.accelerate import accelerate
from nemo_ext.switch.callbacks import Accelerate
from nemo_ext.switch.free_loss import free_loss
from nemo_ext.training.manifests.manifest import read_manifest

_HEADS = {"ctc": "CTC", "hybrid": "Hybrid TDT and CTC"}
_BATCHES_IN_THE_EPOCH, _BUCKETS = 24, 8
_LOGGING_INTERVAL = 100  # NeMo decodes for its training WER on these steps only.
_COLUMNS = {
    "Job": "{job}",
    "Padding": "{padding:.0%}",
    "Seconds": "{seconds[stock].median:s} → {seconds[ours].median:s}",
    "Speed-up": "{speed_up[ours]:×}",
    "Peak, MiB": "{peak_bytes[stock]:MiB} → {peak_bytes[ours]:MiB} ({peak_share[ours]:.2f})",
}


def measure(args: Namespace, report: Report) -> None:
    report.say(
        f"FastConformer, {args.layers} layers of width {args.width} (Large has 17 of 512); batch {args.batch_size} of "
        f"{'recorded' if args.manifest else 'synthesised'} speech; {args.rounds} rounds."
    )
    with tempfile.TemporaryDirectory() as folder:
        batches = max(_BATCHES_IN_THE_EPOCH, 2 * args.rounds)
        manifest = write_utterances(Path(folder), args.manifest, batches * args.batch_size)
        rows = (
            _transcribe(manifest, args) if job == "transcribe" else _train(job, manifest, args) for job in args.jobs
        )
        report.table("jobs", _COLUMNS, rows)


def _train(job: str, manifest: Path, args: Namespace) -> Row:
    """One batch a round. The batches are drawn from NeMo's loader beforehand, so no wait for it is timed."""
    head, _, lhotse = job.partition("-")
    models = {name: build_model(head, layers=args.layers, width=args.width) for name in ("stock", "ours")}
    batches = _typical_batches(models["stock"], manifest, args, lhotse=bool(lhotse))

    def fit(name: str, chosen: Any, meter: StepMeter, accumulated: int = 1) -> StepMeter:
        # The switch's own timing runs stock's modules once, and would do so within the step that we time.
        switch = [Accelerate(front_end=True, spec_augment=True, encoder=True, timing=False)] if name == "ours" else []
        trainer = bare_trainer(
            args.device,
            [*switch, meter],
            precision="bf16-mixed" if args.device.type == "cuda" else "32-true",
            accumulate_grad_batches=accumulated,
            limit_val_batches=0,
            log_every_n_steps=_LOGGING_INTERVAL,
        )
        models[name].set_trainer(trainer)
        with free_loss(models[name]) if name == "stock" and head == "hybrid" else nullcontext():
            trainer.fit(models[name].train(), DataLoader(copy.deepcopy(chosen), batch_size=None))
        return meter

    # A short batch comes first, to compile the kernels and to allocate the gradients, which are not activations.
    # These passes also warm the allocator, so stock, which needs more, comes last.
    warm_up = [_shortest_rows(batches[0]), batches[0]]
    peaks = {name: fit(name, warm_up, StepMeter(memory_step=1), 2).peak_bytes for name in ("ours", "stock")}
    waiting = {name: iter(batches) for name in models}

    def time_next_batch(name: str) -> float:
        # The first step of a `fit` allocates the optimizer's state and starts cold, so the second is timed.
        return fit(name, [next(waiting[name])] * 2, StepMeter()).seconds[1]

    seconds = take_turns({name: partial(time_next_batch, name) for name in models}, rounds=len(batches))
    row = {"job": _HEADS[head] + (", on lhotse's buckets" if lhotse else ""), "padding": _padding(batches)}
    return row | summarize(seconds) | summarize_bytes("peak", peaks)


def _transcribe(manifest: Path, args: Namespace) -> Row:
    """One batch of files through the CTC model's `transcribe`, reading and decoding included."""
    stock, ours = (build_model("ctc", layers=args.layers, width=args.width).to(args.device) for _ in range(2))
    accelerate(ours, modules=["front_end", "encoder"])
    utterances = list(read_manifest(manifest))[: args.batch_size]
    files, durations = [str(each.audio) for each in utterances], [each.duration for each in utterances]
    calls = {
        name: partial(model.eval().transcribe, files, batch_size=len(files), verbose=False)
        for name, model in (("stock", stock), ("ours", ours))
    }
    calls["ours"]()  # compiles the kernels
    peaks = compare_peaks({name: calls[name] for name in ("ours", "stock")}, args.device)
    row = {"job": "Transcribing, CTC", "padding": 1 - statistics.fmean(durations) / max(durations)}
    return row | compare(calls, args.device, rounds=args.rounds, warmup=0) | peaks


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
