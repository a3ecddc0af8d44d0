"""A real EasyMagpieTTS validation pass inside `Trainer.fit`, stock against ours.

The models are tiny, so that nothing is downloaded, and carry idle weights that bring them to the real sizes. The
difference between the two is what offloading adds; a real pass takes far longer, which makes its share smaller.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback

from nemo_ext.cli.bench.offload.measure import MIB, stand_in
from nemo_ext.cli.measuring.report import Row
from nemo_ext.cli.measuring.timing import Spread
from nemo_ext.cli.measuring.trainer import Stopwatch, loader_of
from nemo_ext.cli.toys.tts_models import random_codes_batch, tiny_recipe, write_models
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


def measure(placed_trainer: Callable[..., Trainer], *, rounds: int, scale: float = 1.0) -> list[Row]:
    """Time `rounds` passes of each class, after one to warm up. `placed_trainer` makes a Trainer on the device."""
    with tempfile.TemporaryDirectory() as name, quietly():
        torch.manual_seed(0)
        write_models(folder := Path(name))

        def time_passes(kind: type) -> Row:
            model, auxiliary = _model_with_idle_weights(kind, folder, scale)
            every_model, row = torch.nn.ModuleList([model, *auxiliary]), {}

            def after_step(*_: Any) -> None:
                row["weight_bytes"] = sum(weight.nbytes for weight in every_model.parameters() if not weight.is_cpu)
                torch.manual_seed(0)  # Every pass generates the same speech, and so does the same work.

            # Each gap between training batches holds one whole validation pass, with its moves.
            gaps = Stopwatch("on_train_batch_end", "on_train_batch_start")
            callbacks = [LambdaCallback(on_train_batch_end=after_step), gaps]
            trainer = placed_trainer(callbacks=callbacks, default_root_dir=folder, val_check_interval=1)
            trainer.fit(model, loader_of([random_codes_batch()] * (rounds + 2)), loader_of([random_codes_batch()]))
            return row | {"seconds": Spread.of(gaps.seconds[1:])}

        kinds = {"stock": EasyMagpieTTSModel, "nemo_ext": OffloadedEasyMagpieTTSModel}
        return [{"name": label} | time_passes(kind) for label, kind in kinds.items()]


def _model_with_idle_weights(kind: Any, folder: Path, scale: float) -> tuple[Any, list[torch.nn.Module]]:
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
