"""When a TTS model's codec and validation models are on the device."""

import functools
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from nemo.core.classes import ModelPT
from nemo.utils import logging

from nemo_ext.checks import check_flag
from nemo_ext.errors import InputError
from nemo_ext.ops.activation_budget import format_bytes
from nemo_ext.tts.batches import needs_codec
from nemo_ext.tts.offload import OffloadedModule, OffloadStats
from nemo_ext.tts.offload.auxiliary_models import AuxiliaryModelOffloader, clone_inference_buffers
from nemo_ext.tts.options import offload_options
from nemo_ext.tts.stock import EasyMagpieTTSModel, EasyMagpieTTSModelOnlinePO, MagpieTTSModel, warn_of_nemos_reader


class PlacementPolicy(Callback):
    """Keeps the validation models on the host outside validation, and the codec there until it is used.

    Once a training batch has needed the codec, it stays until an epoch begins with a batch that does not. Each rank
    decides from its own batches, and nothing here communicates.

    Args:
        codec: whether to offload the codec. By default `model.offload.codec` says.
        validation_models: the same for the validation models and `model.offload.validation_models`.
    """

    def __init__(self, codec: bool | None = None, validation_models: bool | None = None) -> None:
        given = {"codec": codec, "validation_models": validation_models}
        self._switches = {name: value for name, value in given.items() if value is not None}
        for name, value in self._switches.items():
            check_flag(name, value)
        self._offloader: AuxiliaryModelOffloader | None = None
        self._reference: AuxiliaryModelOffloader | None = None  # For preference optimization's reference model.
        self._undo = ExitStack()
        self._in_training_batch = False
        self._epoch_needs_codec = False
        self._reported = OffloadStats()

    @property
    def stats(self) -> dict[str, OffloadStats]:
        """The moves of each offloaded model on this rank, in the trainer run that is under way."""
        return {held.name: held.stats for held in self._held}

    def why_not_useful(self, trainer: Trainer) -> str | None:
        """Why nothing would be offloaded in this trainer's run, or None."""
        model = trainer.lightning_module
        if not isinstance(model, EasyMagpieTTSModel | MagpieTTSModel):
            return f"{type(model).__name__} is not an EasyMagpieTTSModel or a MagpieTTSModel"
        if trainer.strategy.root_device.type == "cpu":
            return "this run is on the CPU, so there is no device memory to free"
        if not any(self._switches_for(model).values()):
            return "it is switched off for each of this model's frozen models"
        return None

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._release()
        self._prepare(pl_module, self._undo)
        warn_of_nemos_reader(pl_module)
        if reason := self.why_not_useful(trainer):
            logging.info(f"Offloading does nothing: {reason}.")
            return
        if AuxiliaryModelOffloader.holds(pl_module):
            return
        switches, device = self._switches_for(pl_module), trainer.strategy.root_device
        if isinstance(pl_module, EasyMagpieTTSModelOnlinePO) and not pl_module.reference_free:
            self._take_from_reference(pl_module, device, switches)
        if switches["validation_models"] and isinstance(pl_module, EasyMagpieTTSModelOnlinePO):
            logging.info("The validation models stay on the device: online preference optimization trains on them.")
            switches["validation_models"] = False

        # The model's own `setup` comes after a callback's, too late for what it loads to be taken here.
        if hasattr(pl_module, "attach_validation_models"):
            pl_module.attach_validation_models(stage)
        self._offloader = AuxiliaryModelOffloader(pl_module, device)
        if switches["codec"]:
            self._offloader.take_codec(functools.partial(self._fetch_codec, self._offloader, pl_module))
        if switches["validation_models"]:
            self._offloader.take_validation_models(self._refuse_use_in_training)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # NeMo's main branch encodes silence in this hook, and keeps the codes wherever the codec is at the time.
        if self._codec and type(pl_module).on_fit_start is not ModelPT.on_fit_start:
            self._codec.upload()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epoch_needs_codec = False

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._in_training_batch = True
        if self._codec:
            self._epoch_needs_codec = self._epoch_needs_codec or needs_codec(batch, pl_module.cfg)
            self._evict_idle_codec()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._in_training_batch = False

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._in_training_batch = False  # A skipped batch has no end hook.
        for held in self._validation_models:
            held.module.eval()
            held.upload()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for held in self._validation_models:
            held.evict()
        self._evict_idle_codec()
        clone_inference_buffers(pl_module)

    on_test_start = on_validation_start
    on_test_end = on_validation_end

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._held:
            return
        stats = self.stats.values()
        total = OffloadStats(
            uploads=sum(one.uploads for one in stats),
            bytes_uploaded=sum(one.bytes_uploaded for one in stats),
            seconds=sum(one.seconds for one in stats),
        )
        away = [held for held in self._held if not held.on_device]
        logging.info(
            f"Offloading, epoch {trainer.current_epoch}: {format_bytes(sum(held.nbytes for held in away))} of device "
            f"memory freed ({', '.join(held.name for held in away) or 'training needed the codec'}); "
            f"{total.uploads - self._reported.uploads} uploads moved "
            f"{format_bytes(total.bytes_uploaded - self._reported.bytes_uploaded)} "
            f"in {total.seconds - self._reported.seconds:.3f} s."
        )
        self._reported = total

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._release()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()

    @property
    def _codec(self) -> OffloadedModule | None:
        return self._offloader.codec if self._offloader else None

    @property
    def _validation_models(self) -> list[OffloadedModule]:
        return self._offloader.validation_models if self._offloader else []

    @property
    def _held(self) -> list[OffloadedModule]:
        return [held for offloader in self._offloaders for held in offloader.held]

    @property
    def _offloaders(self) -> list[AuxiliaryModelOffloader]:
        return [offloader for offloader in (self._offloader, self._reference) if offloader]

    def _prepare(self, model: Any, undo: ExitStack) -> None:
        """A subclass may change `model` here, before anything is taken from it. `undo` is closed when the run ends."""

    def _switches_for(self, model: ModelPT) -> dict[str, bool]:
        switches = offload_options(model.cfg) | self._switches
        # A MagpieTTSModel has no validation models: those of its subclasses give rewards.
        return switches if isinstance(model, EasyMagpieTTSModel) else switches | {"validation_models": False}

    def _take_from_reference(self, model: Any, device: torch.device, switches: dict[str, bool]) -> None:
        """The reference model never validates, and runs its codec only on a context that is not cached."""
        self._reference = AuxiliaryModelOffloader(model._reference_model, device, suffix=" of the reference")
        if switches["codec"]:
            self._reference.take_codec(functools.partial(self._fetch_codec, self._reference, model))
        if switches["validation_models"]:
            self._reference.take_validation_models(self._refuse_use_in_training)

    def _fetch_codec(self, offloader: AuxiliaryModelOffloader, model: LightningModule) -> None:
        assert offloader.codec is not None
        if model.device.type != "cpu":
            offloader.codec.upload()
        elif offloader.codec.on_device:  # Lightning has taken the model off the device before the last hooks.
            offloader.codec.evict()
        self._epoch_needs_codec = self._epoch_needs_codec or self._in_training_batch

    def _evict_idle_codec(self) -> None:
        for offloader in self._offloaders:
            if offloader.codec and offloader.codec.on_device and not self._epoch_needs_codec:
                offloader.codec.evict()

    def _refuse_use_in_training(self, held: OffloadedModule) -> None:
        # An ASR model would otherwise just run on the CPU, slowly and with no warning.
        if self._in_training_batch and not held.on_device:
            raise InputError(
                f"a training step ran {held.name}, which is on the host outside validation; "
                "set model.offload.validation_models=false."
            )

    def _release(self) -> None:
        offloaders, self._offloader, self._reference = self._offloaders, None, None
        self._in_training_batch = self._epoch_needs_codec = False
        self._reported = OffloadStats()
        for offloader in offloaders:
            offloader.release()
        self._undo.close()
