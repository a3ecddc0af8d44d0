"""A stock EasyMagpieTTS with and without `lean_steps`: the same weights, batches and random numbers."""

import functools
import math
import tempfile
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import seed_everything
from torch import Tensor

from nemo_ext.cli.bench.emtts import memory
from nemo_ext.cli.bench.harness import warm_allocator
from nemo_ext.cli.measuring.report import COMPARISON, Report, Row
from nemo_ext.cli.measuring.tally import Counts, count
from nemo_ext.cli.measuring.timing import compare
from nemo_ext.cli.measuring.trainer import bare_trainer, loader_of
from nemo_ext.cli.toys import single_turn
from nemo_ext.quiet_nemo import quietly
from nemo_ext.tts.lean import lean_steps
from nemo_ext.tts.stock import EasyMagpieTTSModel
from nemo_ext.tts.validation_models import load_validation_models

_GENERATED_STEPS = 12
_GENERATION = {"use_cfg": True, "cfg_scale": 2.5, "use_inference_mode": False}  # with guidance, as in validation
_FEW_ROWS = 2  # Two rows have the same share of padding as more, and are quicker to count.
_NARROW_WIDTHS = (24, 48, 72)
_Value = TypeVar("_Value")
Pair = dict[str, _Value]  # Stock's and ours.

_SYNCS = {"Work": "{work}", "Host syncs": "{stock} → {ours}"}
_AGREEMENT = (
    "A step allocates {bytes_allocated:MiB} MiB. The loss differs from stock's by {loss:.1e} of it, and a gradient by "
    "at most {gradient:.1e} of that weight's largest. Greedy generation gives {codes} codes."
)
_SHARES = {"As a share of stock's": "{what}", "Here": "{share_here:.2f}", "At the real size": "{real_share:.2f}"}


@dataclass(frozen=True)
class Shape:
    width: int
    layers: int
    rows: int
    frames: int = 108  # Of the longest row: 5 s at 21.5 Hz.
    context_frames: int = 54


def measure(args: Namespace, report: Report) -> None:
    shape = Shape(args.width, args.layers, args.batch_size)
    report.say(f"Float32, width {shape.width}, {shape.layers} layers, {shape.rows} utterances, {args.rounds} rounds.")
    warm_allocator(report)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with quietly():
            single_turn.write_assets(folder)
            real = work_at(folder, Shape(single_turn.REAL_WIDTH, single_turn.REAL_LAYERS, _FEW_ROWS), args.device)
            few, full = (Subject(folder, replace(shape, rows=rows), args.device) for rows in (_FEW_ROWS, shape.rows))
            agreement, syncs = _agreement(full, few), _syncs(full, few)
            shares = [_shares(what, here, real[what]) for what, here in few.work().items()]
            timings = _timings(full, args)  # last, because a Trainer leaves the model on the CPU
        report.table("timings", {"Work": "{work}", **COMPARISON}, timings)
        report.table("syncs", _SYNCS, syncs)
        report.sentence("agreement", _AGREEMENT, agreement)
        report.table("shares", _SHARES, shares)
        with quietly():
            kept = memory.kept_at_real_size(folder)
        report.table("kept", memory.COLUMNS, kept)


def _timings(subject: "Subject", args: Namespace) -> list[Row]:
    def timed(name: str, work: Callable[[], object]) -> Row:
        return {"work": name} | compare(subject.contenders(work), args.device, rounds=args.rounds, warmup=1)

    return [
        timed("Forward and backward", subject.step),
        timed(f"Validation, generating {_GENERATED_STEPS} steps", subject.validation_pass()),
    ]


def _syncs(full: "Subject", few: "Subject") -> list[Row]:
    rows = [{"work": f"A step of {each.rows} utterances"} | each.step_count("host_syncs") for each in (few, full)]
    return [*rows, {"work": "A generated step"} | few.both(few.generation_syncs)]


def _agreement(subject: "Subject", few: "Subject") -> Row:
    stock, ours = subject.both(subject.step).values()
    loss, *gradients = (_difference(mine, theirs) for mine, theirs in zip(ours, stock, strict=True))
    is_same = torch.equal(*few.both(lambda: few.generate(4, temperature=0.0)).values())
    row = {"loss": loss, "gradient": max(gradients), "codes": "the same" if is_same else "OTHER"}
    return row | {"bytes_allocated": subject.step_count("bytes_allocated")}


def _shares(what: str, here: Pair[int], real: Pair[int]) -> Row:
    share_here, real_share = (pair["ours"] / pair["stock"] for pair in (here, real))
    return {"what": what, "here": here, "real": real, "share_here": share_here, "real_share": real_share}


class Subject:
    """One model and one batch, and the things that are measured on them."""

    def __init__(self, folder: Path, shape: Shape, device: torch.device) -> None:
        self._folder, self._device, self.rows = folder, device, shape.rows
        config = single_turn.recipe_at(folder, width=shape.width, layers=shape.layers).model
        config.run_val_inference = False  # Stock would download NVIDIA's models.
        torch.manual_seed(0)
        self.model = EasyMagpieTTSModel(config).to(device)
        for head in self.model.local_transformer_out_projections:  # Untrained, it would stop at random.
            head.bias.data[self.model.audio_eos_id] = -100
        batch = single_turn.ragged_batch(
            self.model, shape.rows, frames=shape.frames, context_frames=shape.context_frames
        )
        self._batch = move_data_to_device(batch, device)

    def both(self, work: Callable[[], _Value]) -> Pair[_Value]:
        return {name: run() for name, run in self.contenders(work).items()}

    def contenders(self, work: Callable[[], _Value]) -> Pair[Callable[[], _Value]]:
        def run(is_lean: bool) -> _Value:
            seed_everything(0, verbose=False)
            with lean_steps(self.model) if is_lean else nullcontext():
                return work()

        return {"stock": functools.partial(run, False), "ours": functools.partial(run, True)}

    def step(self) -> list[Tensor]:
        """Forward and backward. Returns the loss and the gradients."""
        self.model.train().zero_grad()
        loss = self.model.training_step(self._batch, 0)
        loss.backward()
        return [loss.detach(), *(weight.grad for weight in self.model.parameters() if weight.grad is not None)]

    @functools.cached_property
    def _step_counts(self) -> Pair[Counts]:
        return self.both(lambda: count(self.step))

    def step_count(self, field: str) -> Pair[int]:
        """One field of a step's `Counts`."""
        return {who: getattr(counts, field) for who, counts in self._step_counts.items()}

    def generate(self, steps: int, **options: Any) -> Tensor:
        options |= _GENERATION | {"use_local_transformer_for_inference": True}
        return self.model.eval().infer_batch(self._batch, steps, **options).predicted_codes

    def generation_syncs(self) -> int:
        """The host syncs of one more generated step, with the loop around it."""
        # From two steps on, since padding less than four frames for the codec takes syncs of its own.
        fewer, more = (count(functools.partial(self.generate, steps)).host_syncs for steps in (2, 3))
        return more - fewer

    def generation_flops(self) -> int:
        context = {key: value for key, value in self._batch.items() if key.startswith("context")}
        state = self.model.eval().streaming_init(**context, **_GENERATION, use_local_transformer=True)
        step = functools.partial(self.model.streaming_step, state, self._batch["text"][:, 0], use_inference_mode=False)
        while not state.all_predictions:
            step()
        return count(step).flops

    def work(self) -> dict[str, Pair[int]]:
        """The counts that grow with the model's width."""
        allocated = self.step_count("bytes_allocated")
        gradients = sum(weight.grad.nbytes for weight in self.model.parameters() if weight.grad is not None)
        return {
            "Bytes allocated in a step, besides the gradients": {who: n - gradients for who, n in allocated.items()},
            "FLOPs in a step": self.step_count("flops"),
            "FLOPs in a generated step": self.both(self.generation_flops),
        }

    def validation_pass(self) -> Callable[[], object]:
        """`Trainer.validate` on the batch: its loss, generation, decoding, and scoring by two tiny models."""
        model, infer_batch = self.model, self.model.infer_batch.__func__
        for name, part in load_validation_models(model.cfg).items():
            setattr(model, name, part)
        model.run_val_inference = True
        model.infer_batch = lambda batch, **rest: infer_batch(
            model, batch, **rest | {"max_decoder_steps": _GENERATED_STEPS}
        )
        trainer = bare_trainer(self._device, default_root_dir=self._folder)
        return functools.partial(trainer.validate, model, loader_of([self._batch]), verbose=False)


def work_at(folder: Path, shape: Shape, device: torch.device) -> dict[str, Pair[int]]:
    """`Subject.work` at any width. Each count is a quadratic in the width, so three narrow models fix it."""
    counted = {width: Subject(folder, replace(shape, width=width), device).work() for width in _NARROW_WIDTHS}
    # Lagrange interpolation, in exact fractions.
    weights = {
        width: math.prod(Fraction(shape.width - other, width - other) for other in counted if other != width)
        for width in counted
    }
    return {
        what: {who: round(sum(weights[width] * counted[width][what][who] for width in counted)) for who in pair}
        for what, pair in counted[_NARROW_WIDTHS[0]].items()
    }


def _difference(ours: Tensor, stock: Tensor) -> float:
    return float((ours - stock).abs().max() / stock.abs().max().clamp(min=torch.finfo(stock.dtype).tiny))
