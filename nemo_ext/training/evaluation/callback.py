"""The callback that counts every utterance once in validation and test metrics."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from nemo.utils import logging

from nemo_ext.training.evaluation.coverage import check_shards
from nemo_ext.training.evaluation.sharding import check_loader, shard
from nemo_ext.training.families import family_of
from nemo_ext.training.families.scorer import UTTERANCES, Scorer, Totals, unknown_family, unsupported
from nemo_ext.training.lightning_internals import flatten_loaders, restart_validation, validation_loaders
from nemo_ext.training.loader_callback import Layer, LoaderCallback, require_ddp
from nemo_ext.training.ranks import all_gather


class ExactEvaluation(LoaderCallback):
    """Makes NeMo's validation and test metrics independent of the number of ranks and the batch size.

    A dataset of your own may have a `DistributedSampler`, shard itself without overlap, or not shard at all. A stream
    that is not lhotse's is first read once, to count its batches. A `limit_*_batches` applies to each rank.

    A rank with nothing left repeats a batch, which the metrics leave out. The step still runs, so EasyMagpieTTS writes
    its audio to `val_audios/`. A CTC or transducer step returns its losses as means over utterances, and the configured
    reduction applies at the end of the pass.

    Example:
        Trainer(devices=8, callbacks=[ExactEvaluation()]).validate(model)
    """

    layer = Layer.BATCHING
    unused_reason = "the run has no validation or test data"

    def __init__(self) -> None:
        self._evaluation: _Evaluation | None = None
        self._is_announced = False
        self._checked_datasets: list[Any] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Check now: the first validation may be hours away.
        loaders = validation_loaders(trainer) if trainer.enable_validation else []
        if not loaders:
            self.warn_unused("this fit does not validate; see model.validation_ds and trainer.limit_val_batches")
        for loader in loaders:
            _check_model(trainer, "val")
            self._check_data(trainer, loader)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        restart_validation(checkpoint)

    def wrap_loader(self, trainer: Trainer, loader: Any) -> Any:
        if trainer.training or trainer.predicting:
            return loader
        _check_model(trainer, "test" if trainer.testing else "val")
        self._check_data(trainer, loader)
        own_shard = shard(trainer, loader)
        if not self._is_announced:
            self._is_announced = True
            logging.info("ExactEvaluation is on: validation and test metrics count each utterance once.")
        return own_shard

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluation = _Evaluation(_scorer_for(pl_module, "val"), flatten_loaders(trainer.val_dataloaders))

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluation = _Evaluation(_scorer_for(pl_module, "test"), flatten_loaders(trainer.test_dataloaders))

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        assert self._evaluation is not None
        self._evaluation.add(outputs, batch, batch_idx, dataloader_idx)

    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._replace_step_outputs(trainer, pl_module.validation_step_outputs)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._replace_step_outputs(trainer, pl_module.test_step_outputs)

    def release(self, trainer: Trainer) -> None:
        self._checked_datasets = []
        if self._evaluation is not None:
            self._evaluation.abandon()
            self._evaluation = None

    def _check_data(self, trainer: Trainer, loader: Any) -> None:
        check_loader(loader)
        if not any(dataset is loader.dataset for dataset in self._checked_datasets):
            check_shards(trainer, loader)
            self._checked_datasets.append(loader.dataset)

    def _replace_step_outputs(self, trainer: Trainer, step_outputs: list[Any]) -> None:
        """Leave one output for each set, the same on every rank, for the model's end-of-epoch hook to log."""
        assert self._evaluation is not None
        self._evaluation.close()
        whole_sets = self._evaluation.whole_set_outputs(trainer)
        self._evaluation = None  # Last, so that `release` still clears the outputs if the line above raises.
        step_outputs[:] = whole_sets if len(whole_sets) > 1 else whole_sets[0]


class _Evaluation:
    """One pass over the evaluation sets."""

    def __init__(self, scorer: Scorer, shards: list[Any]) -> None:
        self._scorer, self._shards = scorer, shards
        self._totals = [Totals() for _ in shards]
        self._steps = [0 for _ in shards]
        self._undo = ExitStack()
        scorer.prepare(self._undo)

    def add(self, output: Any, batch: Any, step: int, set_index: int) -> None:
        if not isinstance(output, Mapping):
            raise unsupported(f"the evaluation step of {type(self._scorer.model).__name__} does not return its metrics")
        self._steps[set_index] = step + 1
        if not self._shards[set_index].is_dummy(step):
            self._scorer.add(self._totals[set_index], output, batch)

    def whole_set_outputs(self, trainer: Trainer) -> list[list[dict[str, Any]]]:
        merged = [Totals.merged(parts) for parts in zip(*all_gather(trainer, self._totals), strict=True)]
        for own_shard, totals, steps in zip(self._shards, merged, self._steps, strict=True):
            if hasattr(own_shard, "check_scored"):  # Not `isinstance`: a Prefetcher may wrap the shard.
                own_shard.check_scored(int(totals.sums.get(UTTERANCES, 0)), steps * trainer.world_size)
        return [[self._scorer.whole_set_output(totals)] if UTTERANCES in totals else [] for totals in merged]

    def close(self) -> None:
        self._undo.close()

    def abandon(self) -> None:
        """Drop the outputs so far. They include dummy batches, and NeMo would average them into its next pass."""
        self.close()
        model = self._scorer.model
        outputs = model.validation_step_outputs if self._scorer.prefix == "val" else model.test_step_outputs
        outputs[:] = [[] for _ in self._shards] if len(self._shards) > 1 else []


def _scorer_for(model: LightningModule, prefix: str) -> Scorer:
    if (family := family_of(model)) is None:
        raise unknown_family(model)
    return family.scorer(prefix)


def _check_model(trainer: Trainer, prefix: str) -> None:
    require_ddp(trainer, "ExactEvaluation")
    _scorer_for(trainer.lightning_module, prefix)
