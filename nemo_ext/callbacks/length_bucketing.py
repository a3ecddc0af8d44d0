"""Training batches of similar length."""

import os
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from nemo.core import ModelPT
from nemo.utils import logging
from torch import Tensor
from torch.utils.data import IterableDataset

from nemo_ext.callbacks import loader_inspection as inspection
from nemo_ext.callbacks.bucketing.loss_weights import StepWeights, why_not_weighted
from nemo_ext.callbacks.bucketing.schedule import clear_schedule_length, set_schedule_length
from nemo_ext.callbacks.trainer.checkpoint import Position, align_progress, callback_state, has_progress
from nemo_ext.callbacks.trainer.hook import Layer, LoaderCallback
from nemo_ext.callbacks.trainer.ranks import gathered, require_ddp
from nemo_ext.callbacks.trainer.sources import training_loaders
from nemo_ext.data.batch_plan import BatchPlan, check_plan_options
from nemo_ext.data.bucketed_loader import BucketedLoader
from nemo_ext.errors import InputError, cannot_serve
from nemo_ext.families import family_of

_STATE_VERSION = 1


class LengthBucketing(LoaderCallback):
    """Batches a manifest training loader by length, so that each utterance is seen once an epoch with little padding.

    Args:
        batch_duration: the most seconds of audio in a rank's batch, padding included. None keeps the batch size.
        num_buckets: None fits the buckets to the data; 1 is plain shuffling.
        seed: of the batches. None follows `seed_everything`.

    Example:
        Trainer(callbacks=[LengthBucketing(batch_duration=600)]).fit(model)
    """

    layer = Layer.BATCHING

    def __init__(self, batch_duration: float | None = None, num_buckets: int | None = None, seed: int | None = None):
        check_plan_options(batch_duration, num_buckets, seed)
        self.batch_duration, self.num_buckets, self.seed = batch_duration, num_buckets, seed
        self._plan: BatchPlan | None = None
        self._planned_dataset: Any = None
        self._fingerprint: int | None = None
        self._run_seed = 0
        self._resume_at: Position | None = None
        self._loader: BucketedLoader | None = None
        self._weights: StepWeights | None = None
        self._schedule_is_set = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != TrainerFn.FITTING:
            return
        self._fingerprint = self._resume_at = None
        _set_up_deferred_data(trainer, pl_module)
        loaders = training_loaders(trainer)
        if loaders and all(map(inspection.lhotse_parts, loaders)):
            logging.warning(
                "LengthBucketing leaves the training loader alone: lhotse does its own bucketing, which "
                "train_ds.use_bucketing=true turns on."
            )
        elif len(loaders) > 1:
            raise _refusal(f"there are {len(loaders)} training loaders, and it plans the epoch of one")
        elif loaders:
            require_ddp(trainer, "LengthBucketing")
            if trainer.overfit_batches:  # type: ignore[attr-defined]
                raise _refusal("trainer.overfit_batches needs the same batches every epoch")
            if trainer.world_size > 1 and (reason := why_not_weighted(pl_module)):
                raise _refusal(reason)
            seed = int(os.environ.get("PL_GLOBAL_SEED", torch.initial_seed())) if self.seed is None else self.seed
            self._run_seed = gathered(trainer, seed)[0]
            plan = self._make_plan(trainer, loaders[0])
            self._schedule_is_set = set_schedule_length(trainer, pl_module, len(plan))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._release_schedule(pl_module)

    def wrap_loader(self, trainer: Trainer, loader: Any) -> Any:
        if not trainer.training or self._plan is None:
            return loader
        plan = self._plan if loader.dataset is self._planned_dataset else self._make_plan(trainer, loader)
        self._loader = BucketedLoader(loader, plan, seed=self._run_seed, rank=trainer.global_rank)
        # Now, because Lightning starts the workers before it calls `set_epoch`.
        self._loader.start_at(*self._resume_at or Position(trainer.current_epoch, 0))
        self._resume_at = None
        return self._loader

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._loader is not None and trainer.world_size > 1:
            self._release_weights()
            family = family_of(pl_module)
            assert family is not None
            self._weights = StepWeights(family, batch, self._loader.is_dummy(batch_idx))

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._weights is not None:
            self._weights.apply(loss)

    def state_dict(self) -> dict[str, Any]:
        if self._fingerprint is None:
            return {}
        return {"version": _STATE_VERSION, "seed": self._run_seed, "plan": self._fingerprint}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._plan is None or not has_progress(checkpoint):
            return
        state = callback_state(checkpoint, self.state_key)
        if state.get("version", _STATE_VERSION) > _STATE_VERSION:
            raise InputError("The checkpoint's LengthBucketing state is from a later nemo_ext; upgrade nemo_ext.")
        if self.seed is None:
            self._run_seed = state.get("seed", self._run_seed)
        self._resume_at = align_progress(
            checkpoint,
            same_plan=(state.get("plan"), state.get("seed")) == (self._fingerprint, self._run_seed),
            steps=len(self._plan),
            accumulation=trainer.accumulate_grad_batches,
        )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._release(pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._release(pl_module)

    def _make_plan(self, trainer: Trainer, loader: Any) -> BatchPlan:
        if reason := inspection.why_not_a_plain_loader(loader):
            raise _refusal(reason)
        name = type(loader.dataset).__name__
        if isinstance(loader.dataset, IterableDataset):
            raise _refusal(f"{name} is a stream and cannot be read in another order; train_ds.use_lhotse can bucket it")
        if reason := inspection.why_not_each_index_once(loader):
            raise _refusal(reason)
        durations, batch_size = inspection.durations_of(loader.dataset), inspection.batch_size_of(loader)
        if durations is None or batch_size is None:
            raise _refusal(f"{name} does not give the duration of each utterance")
        plan = BatchPlan(
            durations,
            batch_size=batch_size if self.batch_duration is None else None,
            batch_duration=self.batch_duration,
            num_buckets=self.num_buckets,
            world_size=trainer.world_size,
        )
        self._plan, self._planned_dataset, self._fingerprint = plan, loader.dataset, plan.fingerprint
        if len(set(gathered(trainer, self._fingerprint))) > 1:
            raise _refusal("the ranks have different training manifests, and it shards one manifest itself")
        logging.info(f"LengthBucketing: {len(durations)} utterances in {len(plan)} steps an epoch.")
        if loader.drop_last:
            logging.warning("LengthBucketing ignores drop_last: every utterance is seen once an epoch.")
        if self.batch_duration is not None and (too_long := int((durations > self.batch_duration).sum())):
            logging.warning(
                f"LengthBucketing: {too_long} utterances are longer than batch_duration={self.batch_duration} and "
                "get a batch each; train_ds.max_duration would leave them out."
            )
        return plan

    def _release(self, pl_module: LightningModule) -> None:
        self._release_weights()
        self._release_schedule(pl_module)
        self._plan = self._planned_dataset = self._loader = None

    def _release_weights(self) -> None:
        if self._weights is not None:
            self._weights.close()
            self._weights = None

    def _release_schedule(self, pl_module: LightningModule) -> None:
        if self._schedule_is_set:
            clear_schedule_length(pl_module)
            self._schedule_is_set = False


def _set_up_deferred_data(trainer: Trainer, model: Any) -> None:
    """NeMo would do this just after the callbacks' `setup`, but the schedule needs the step count before then."""
    config = model.cfg.get("train_ds") if isinstance(model, ModelPT) else None
    if config is not None and config.get("defer_setup", False) and not training_loaders(trainer):
        model.setup_training_data(config)


def _refusal(reason: str) -> InputError:
    return cannot_serve("LengthBucketing", reason)
