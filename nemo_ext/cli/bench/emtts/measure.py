"""A stock EasyMagpieTTS with and without `lean_steps`: the same weights, batches and random numbers."""

import functools
import math
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Trainer, seed_everything
from torch import Tensor

from nemo_ext.cli.bench.emtts.counts import Demands, demands_of
from nemo_ext.cli.measuring.report import table
from nemo_ext.cli.measuring.timing import Spread, interleave
from nemo_ext.cli.toys.quiet import quietly
from nemo_ext.cli.toys.toy_tts import single_turn
from nemo_ext.ops.activation_budget import format_bytes
from nemo_ext.tts.lean import lean_steps
from nemo_ext.tts.stock import EasyMagpieTTSModel
from nemo_ext.tts.validation_models import load_validation_models

_STOCK, _OURS = "stock", "nemo_ext"
_GENERATED_STEPS = 12
_GENERATION = {"use_cfg": True, "cfg_scale": 2.5, "use_inference_mode": False}  # Guided, as validation's is.
_FEW_ROWS = 2  # Have the same share of padding as any number, and cost least to count.
_NARROW_WIDTHS = (24, 48, 72)
_Value = TypeVar("_Value")
Pair = dict[str, _Value]  # Stock's and ours.


@dataclass(frozen=True)
class Shape:
    width: int
    layers: int
    rows: int
    frames: int = 108  # Of the longest row: 5 s at 21.5 Hz.
    context_frames: int = 54


@dataclass(frozen=True)
class Result:
    shape: Shape
    steps: dict[int, Pair[Demands]]  # By batch size.
    generation_syncs: Pair[int]
    seconds: dict[str, Pair[list[float]]]
    work: dict[str, Pair[int]]  # On `_FEW_ROWS`, as is the next.
    work_at_real_size: dict[str, Pair[int]]
    loss_difference: float  # As a share of stock's.
    gradient_difference: float  # The largest, as a share of that weight's largest gradient.
    same_generated_codes: bool


class Subject:
    """One model and one batch, and the things that are measured on them."""

    def __init__(self, folder: Path, shape: Shape, device: torch.device) -> None:
        self._folder, self._device = folder, device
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

        return {_STOCK: functools.partial(run, False), _OURS: functools.partial(run, True)}

    def step(self) -> list[Tensor]:
        """Forward and backward. Returns the loss and the gradients."""
        self.model.train().zero_grad()
        loss = self.model.training_step(self._batch, 0)
        loss.backward()
        return [loss.detach(), *(weight.grad for weight in self.model.parameters() if weight.grad is not None)]

    def step_demands(self) -> Pair[Demands]:
        return self.both(lambda: demands_of(self.step))

    def generate(self, steps: int, **options: Any) -> Tensor:
        options |= _GENERATION | {"use_local_transformer_for_inference": True}
        return self.model.eval().infer_batch(self._batch, steps, **options).predicted_codes

    def generation_syncs(self) -> int:
        """Of one more step, with the loop around it."""
        # From two steps on, since padding less than four frames for the codec takes syncs of its own.
        fewer, more = (demands_of(functools.partial(self.generate, steps)).host_syncs for steps in (2, 3))
        return more - fewer

    def generation_flops(self) -> int:
        context = {key: value for key, value in self._batch.items() if key.startswith("context")}
        state = self.model.eval().streaming_init(**context, **_GENERATION, use_local_transformer=True)
        step = functools.partial(self.model.streaming_step, state, self._batch["text"][:, 0], use_inference_mode=False)
        while not state.all_predictions:
            step()
        return demands_of(step).flops

    def work(self) -> dict[str, Pair[int]]:
        steps = self.step_demands()
        gradients = sum(weight.grad.nbytes for weight in self.model.parameters() if weight.grad is not None)
        return {
            "Bytes allocated in a step, besides the gradients": {
                who: step.bytes_allocated - gradients for who, step in steps.items()
            },
            "FLOPs in a step": {who: step.flops for who, step in steps.items()},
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
        trainer = Trainer(
            accelerator=self._device.type,
            devices=1 if self._device.index is None else [self._device.index],
            default_root_dir=self._folder,
            logger=False,
            enable_progress_bar=False,
        )
        batches: Any = [self._batch]
        loader = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=dict)
        return functools.partial(trainer.validate, model, loader, verbose=False)


def measure(shape: Shape, device: torch.device, *, rounds: int) -> Result:
    with tempfile.TemporaryDirectory() as name, quietly():
        folder = Path(name)
        single_turn.write_assets(folder)
        real = work_at(folder, Shape(single_turn.REAL_WIDTH, single_turn.REAL_LAYERS, _FEW_ROWS), device)
        few = Subject(folder, replace(shape, rows=_FEW_ROWS), device)
        subject = Subject(folder, shape, device)
        timed = functools.partial(interleave, rounds=rounds, warmup=0, device=device)  # Counting has warmed up.

        stock, ours = subject.both(subject.step).values()
        loss, *gradients = (_difference(mine, theirs) for mine, theirs in zip(ours, stock, strict=True))
        return Result(
            shape=shape,
            loss_difference=loss,
            gradient_difference=max(gradients),
            same_generated_codes=torch.equal(*few.both(lambda: few.generate(4, temperature=0.0)).values()),
            steps={_FEW_ROWS: few.step_demands(), shape.rows: subject.step_demands()},
            generation_syncs=few.both(few.generation_syncs),
            work=few.work(),
            work_at_real_size=real,
            seconds={
                "A step, forward and backward": timed(subject.contenders(subject.step)),
                f"A validation pass that generates {_GENERATED_STEPS} steps": timed(
                    subject.contenders(subject.validation_pass())
                ),
            },
        )


def work_at(folder: Path, shape: Shape, device: torch.device) -> dict[str, Pair[int]]:
    """`Subject.work` at any width. Each count is a quadratic in the width, so three narrow models fix it."""
    counted = {width: Subject(folder, replace(shape, width=width), device).work() for width in _NARROW_WIDTHS}
    # Lagrange's weights.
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


def describe(result: Result) -> str:
    shape = result.shape
    rows: list[tuple[object, ...]] = [
        (f"Host syncs in a step of {count} utterances", *(each.host_syncs for each in pair.values()), "")
        for count, pair in result.steps.items()
    ]
    rows.append(("Host syncs in a generated step", *result.generation_syncs.values(), ""))
    allocated = {who: each.bytes_allocated for who, each in result.steps[shape.rows].items()}
    rows.append(
        ("Bytes allocated in a step", *map(format_bytes, allocated.values()), f"{_share(allocated):.2f} of stock's")
    )
    for what, times in result.seconds.items():
        gain = Spread.of_ratio(times[_STOCK], times[_OURS]).format("× as fast")
        rows.append((what, *(Spread.of(seconds).format(" s") for seconds in times.values()), gain))
    shares = [(what, _share(result.work[what]), _share(pair)) for what, pair in result.work_at_real_size.items()]
    return "\n\n".join(
        [
            f"The single-turn recipe in float32 at width {shape.width} with {shape.layers} decoder layers: "
            f"{shape.rows} utterances, 30% padding, 16 × 2,024 logits. The codec and the validation models are tiny.",
            table(("EasyMagpieTTS", "Stock", "nemo_ext", "Ratio"), rows),
            f"The loss differs from stock's by {result.loss_difference:.1e} of it, and a gradient by at most "
            f"{result.gradient_difference:.1e} of that weight's largest. "
            f"Greedy generation gives {'the same' if result.same_generated_codes else 'OTHER'} codes.",
            f"Syncs do not depend on the width. The other gains shrink at the real size, width "
            f"{single_turn.REAL_WIDTH} and {single_turn.REAL_LAYERS} layers, where these counts are extrapolated from "
            "three narrow models. A step that is bound by arithmetic there gains what its FLOPs do.",
            table(
                ("As a share of stock's", "Here", "At the real size", "Share of the saving that is left"),
                ((what, f"{here:.2f}", f"{real:.2f}", f"{(1 - real) / (1 - here):.0%}") for what, here, real in shares),
            ),
        ]
    )


def _share(pair: Pair[int]) -> float:
    return pair[_OURS] / pair[_STOCK]
