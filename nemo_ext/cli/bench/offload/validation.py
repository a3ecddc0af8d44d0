"""A real EasyMagpieTTS validation pass inside `Trainer.fit`, stock against ours.

The models are tiny, so that nothing is downloaded, and carry idle weights that bring them to the real sizes. The
difference between the two is what offloading adds; a real pass takes far longer, which makes its share smaller.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from nemo_ext.cli.bench.offload.measure import MIB, stand_in
from nemo_ext.cli.measuring.report import Row
from nemo_ext.cli.measuring.timing import Spread
from nemo_ext.cli.measuring.trainer import loader_of
from nemo_ext.cli.toys.tts_models import random_codes_batch, tiny_recipe, write_models
from nemo_ext.ops.devices import now
from nemo_ext.quiet_nemo import quietly
from nemo_ext.tts.model import OffloadedEasyMagpieTTSModel
from nemo_ext.tts.options import MULTI_TURN
from nemo_ext.tts.stock import EasyMagpieTTSModel
from nemo_ext.tts.validation_models import load_validation_models

COLUMNS = {
    "EasyMagpieTTS": "{name}",
    "A validation pass, ms": "{seconds:ms}",
    "Weights on the device in training, MiB": "{weight_bytes:MiB}",
}


class _Stopwatch(Callback):
    """Times the gaps between training batches, each of which holds one whole validation pass."""

    def __init__(self, models: list[torch.nn.Module]) -> None:
        self.gaps: list[float] = []
        self.weight_bytes = 0
        self._models = torch.nn.ModuleList(models)
        self._batch_ended: float | None = None

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._batch_ended is not None:
            self.gaps.append(now(trainer.strategy.root_device) - self._batch_ended)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.weight_bytes = sum(weight.nbytes for weight in self._models.parameters() if not weight.is_cpu)
        torch.manual_seed(0)  # Every pass generates the same speech, and so does the same work.
        self._batch_ended = now(trainer.strategy.root_device)


def measure(placed_trainer: Callable[..., Trainer], *, rounds: int, scale: float = 1.0) -> list[Row]:
    """Time `rounds` passes of each class, after one to warm up. `placed_trainer` makes a Trainer on the device."""
    passes = []
    with tempfile.TemporaryDirectory() as name, quietly():
        folder = Path(name)
        torch.manual_seed(0)
        write_models(folder)
        for label, kind in (("stock", EasyMagpieTTSModel), ("nemo_ext", OffloadedEasyMagpieTTSModel)):
            model, auxiliary = _weighted_model(kind, folder, scale)
            stopwatch = _Stopwatch([model, *auxiliary])
            trainer = placed_trainer(callbacks=[stopwatch], default_root_dir=folder, val_check_interval=1)
            trainer.fit(model, loader_of([random_codes_batch()] * (rounds + 2)), loader_of([random_codes_batch()]))
            seconds = Spread.of(stopwatch.gaps[1:])
            passes.append({"name": label, "seconds": seconds, "weight_bytes": stopwatch.weight_bytes})
    return passes


def _weighted_model(kind: Any, folder: Path, scale: float) -> tuple[Any, list[torch.nn.Module]]:
    config = tiny_recipe(folder).model
    for key in ("target", "train_ds", "validation_ds", *MULTI_TURN):
        del config[key]
    config.optim.lr = 0.0
    config.lean_steps = False  # So that the two differ by the moves alone.
    config.run_val_inference = kind is not EasyMagpieTTSModel  # Stock would download NVIDIA's models.
    torch.manual_seed(0)
    model = kind(config)
    if kind is EasyMagpieTTSModel:
        model.run_val_inference = True
        for name, part in load_validation_models(config).items():
            setattr(model, name, part)
    else:
        model.attach_validation_models("fit")
    parts = {
        "codec": model._codec_model,
        "parakeet": model._eval_asr_model,
        "titanet": model._eval_speaker_verification_model,
    }
    for name, part in parts.items():
        part.idle_weights = stand_in(MIB[name] * scale)
    return model, list(parts.values())
