"""Timing one EasyMagpieTTS with stock's steps and with the lean ones, on the same batches and random numbers."""

import functools
import itertools
import statistics
import tempfile
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from omegaconf import DictConfig

from nemo_ext.attributes import overridden
from nemo_ext.cli.measuring.timing import keep_allocator_warm, take_turns
from nemo_ext.cli.measuring.trainer import StepMeter, Stopwatch, bare_trainer, loader_of
from nemo_ext.errors import InputError
from nemo_ext.quiet_nemo import quietly
from nemo_ext.tts import options
from nemo_ext.tts.batches import needs_codec
from nemo_ext.tts.lean import why_not_lean
from nemo_ext.tts.model import OffloadedEasyMagpieTTSModel
from nemo_ext.tts.offload.auxiliary_models import frozen_models
from nemo_ext.tts.offload.placement import PlacementPolicy

STOCK, LEAN = "stock steps", "lean steps"
_VALIDATION_BATCHES = 1


@dataclass
class Run:
    """One round of one kind of step."""

    step_seconds: float  # The mean, optimizer included.
    validation_seconds: float  # Of its batches, without the moves around them.
    move_seconds: float  # Of offloading, over the whole round.
    losses: list[float]


@dataclass
class Profile:
    device: torch.device
    weights: int
    steps: int
    generates: bool
    is_multi_turn: bool
    frozen_bytes: dict[str, int]
    training_needs_codec: bool
    runs: dict[str, list[Run]]


def measure(config: DictConfig, trainer_options: dict[str, Any], origin: Path, *, steps: int, rounds: int) -> Profile:
    keep_allocator_warm()
    config.optim.lr = 0.0  # Every round then meets the same weights, and generates the same speech.
    with tempfile.TemporaryDirectory() as folder, quietly():
        first = _trainer(trainer_options, folder, origin)
        model = OffloadedEasyMagpieTTSModel(config, first)
        if reason := why_not_lean(model):
            raise InputError(f"there is nothing to compare with stock's steps: {reason}.")
        training = _first(model.train_dataloader(), steps)
        validation = _first(model.val_dataloader(), _VALIDATION_BATCHES)
        if not training:
            raise InputError(f"{origin}: model.train_ds gives no batch; check its data and its filters.")

        def run(name: str) -> Run:
            policy, moves = PlacementPolicy(codec=True, validation_models=True), {}
            meter, validating = StepMeter(), Stopwatch("on_validation_batch_start", "on_validation_batch_end")
            keep_moves = LambdaCallback(on_train_end=lambda *_: moves.update(policy.stats))  # Teardown clears them.
            trainer = _trainer(trainer_options, folder, origin, [meter, validating, keep_moves, policy])
            seed_everything(0, verbose=False)
            with overridden(model, "_lean", None) if name == STOCK else nullcontext():
                trainer.fit(model, loader_of(training), loader_of(validation))
            move_seconds = sum(stats.seconds for stats in moves.values())
            return Run(statistics.fmean(meter.seconds), sum(validating.seconds), move_seconds, meter.losses)

        runs = take_turns({name: functools.partial(run, name) for name in (STOCK, LEAN)}, rounds=rounds, warmup=1)
        model.attach_validation_models("fit")
    return Profile(
        device=first.strategy.root_device,
        weights=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        steps=len(training),
        generates=model.run_val_inference,
        is_multi_turn=options.is_multi_turn(config),
        frozen_bytes={name: _bytes_of(part) for name, part in frozen_models(model).items()},
        training_needs_codec=any(needs_codec(batch, config) for batch in training),
        runs=runs,
    )


def _trainer(given: dict[str, Any], folder: str, origin: Path, callbacks: Iterable[Callback] = ()) -> Trainer:
    try:
        return bare_trainer(None, callbacks, **given, default_root_dir=folder)
    except (MisconfigurationException, ValueError) as error:
        raise InputError(f"{origin}: {str(error).rstrip('.')}; override it, as in trainer.accelerator=cpu.") from None


def _first(loader: Any, count: int) -> list[Any]:
    return [] if loader is None else list(itertools.islice(loader, count))


def _bytes_of(module: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in itertools.chain(module.parameters(), module.buffers()))
