"""The callback that wraps each of a trainer's loaders in a `Prefetcher`."""

import functools
import math
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from nemo.utils import logging
from torch.utils.data import DataLoader

from nemo_ext.checks import check_whole
from nemo_ext.training.lightning_internals import (
    active_loop,
    batch_limit,
    batches_left,
    existing_loaders,
    flatten_loaders,
)
from nemo_ext.training.loader_callback import Layer, LoaderCallback, captures_cuda_graph, unsupported_run
from nemo_ext.training.loader_inspection import uses_global_rng
from nemo_ext.training.loader_wrapper import LoaderWrapper
from nemo_ext.training.prefetch.prefetcher import Prefetcher

_BREAKS_CAPTURE = "CUDAGraphCallback captures in global mode, which an allocation on another thread would break"


class Prefetch(LoaderCallback):
    """Takes training, validation and test batches from the workers, and copies them to the device, in the background.

    It never reads past the trainer's `limit_*_batches` or `max_steps`.

    Args:
        depth: the most batches read ahead.

    Example:
        Trainer(callbacks=[Prefetch()]).fit(model)
    """

    layer = Layer.PREFETCH
    unused_reason = "the run has no torch DataLoader for training, validation or testing"

    def __init__(self, depth: int = 2) -> None:
        check_whole("depth", depth, least=1)
        self.depth = depth

    def why_not_useful(self, trainer: Trainer) -> str | None:
        """Why this run would refuse the callback, or give it nothing at all to do. Callable from `setup` on."""
        if captures_cuda_graph(trainer):
            return _BREAKS_CAPTURE
        if trainer.state.fn == TrainerFn.PREDICTING:
            return "it does not support trainer.predict"
        if (loaders := existing_loaders(trainer)) is None:
            return None
        supported = [loader for loader in loaders if isinstance(loader, (DataLoader, LoaderWrapper))]
        if not supported:
            return "this run has no torch DataLoader"
        if trainer.strategy.root_device.type == "cpu" and not any(loader.num_workers for loader in supported):
            return "every loader has num_workers=0, and the batches stay on the CPU"
        return None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if captures_cuda_graph(trainer):
            raise unsupported_run("Prefetch", _BREAKS_CAPTURE)
        super().setup(trainer, pl_module, stage)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if any(isinstance(loader, DataLoader) for loader in flatten_loaders(trainer.train_dataloader)):
            # Setting it up again would draw new seeds for its workers.
            logging.warning(
                "Prefetch leaves the training loader alone: something that came earlier in `setup` started it, as "
                "reading trainer.estimated_stepping_batches does."
            )

    def wrap_loader(self, trainer: Trainer, loader: Any) -> Any:
        if trainer.predicting or isinstance(loader, Prefetcher):
            return loader
        if not isinstance(loader, (DataLoader, LoaderWrapper)):
            logging.warning(f"Prefetch leaves this {type(loader).__name__} alone: it is not a torch DataLoader.")
            return loader
        device = trainer.strategy.root_device
        if device.type != "cpu" and (hook := _overridden_transfer_hook(trainer)):
            logging.warning(f"Prefetch leaves the copy to {device} to Lightning: `{hook}` expects a batch on the CPU.")
            device = torch.device("cpu")
        if device.type == "cpu" and loader.num_workers == 0:
            logging.info("Prefetch has nothing to do for a loader with num_workers=0 whose batches stay on the CPU.")
        prefetcher = Prefetcher(loader, device, self.depth)
        prefetcher._under_trainer = True
        prefetcher._read_limit = functools.partial(_batches_lightning_will_fetch, trainer, active_loop(trainer), loader)
        # A dataset or sampler that uses this process's random generators shares them with the model. Reading ahead
        # would change the order of their draws, and so the results of a seeded run.
        if loader.num_workers == 0:
            prefetcher._read_limit = _no_read_ahead
        elif uses_global_rng(loader.sampler):
            logging.warning(
                "Prefetch does not read ahead of a lhotse sampler that draws from Python's global generator, as "
                "truncate_duration with truncate_offset_type=random makes it do: the batches could change."
            )
            prefetcher._read_limit = _no_read_ahead
        return prefetcher

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _close(trainer.val_dataloaders)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _close(trainer.test_dataloaders)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _close(trainer.train_dataloader)

    def release(self, trainer: Trainer) -> None:
        for loaders in (trainer.train_dataloader, trainer.val_dataloaders, trainer.test_dataloaders):
            _close(loaders)


def _no_read_ahead() -> float:
    return 0


def _batches_lightning_will_fetch(trainer: Trainer, loop: Any, loader: Any) -> float:
    """How many batches Lightning will take in the pass now starting.

    Reading past them would drop data from a stream that goes on in the next epoch, and move the random state of
    persistent workers.
    """
    if loop is trainer.fit_loop:
        steps = math.inf if trainer.max_steps < 0 else trainer.max_steps - trainer.global_step
        return min(batches_left(loop), steps * trainer.accumulate_grad_batches)
    # `batches_left` counts all the evaluation sets together, while the limits apply to each.
    limit = batch_limit(trainer)
    if isinstance(limit, float):
        limit = math.inf if limit == 1 else int(len(loader) * limit)
    return min(batches_left(loop), limit, trainer.num_sanity_val_steps if trainer.sanity_checking else math.inf)


def _overridden_transfer_hook(trainer: Trainer) -> str | None:
    """The name of a hook of the user's that gets batches before Lightning has moved them, or None."""
    owners = ((trainer.lightning_module, LightningModule), (getattr(trainer, "datamodule", None), LightningDataModule))
    for hook in ("on_before_batch_transfer", "transfer_batch_to_device"):
        if any(is_overridden(hook, owner, parent) for owner, parent in owners):
            return hook
    for step in ("training_step", "validation_step", "test_step"):
        if is_param_in_hook_signature(getattr(trainer.lightning_module, step), "dataloader_iter", explicit=True):
            return f"{step}(dataloader_iter)"
    return None


def _close(loaders: Any) -> None:
    for loader in flatten_loaders(loaders):
        if isinstance(loader, Prefetcher):
            loader.close()
