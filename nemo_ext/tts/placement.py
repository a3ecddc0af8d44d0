"""When EasyMagpieTTS's codec and validation models are on the device."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from nemo.collections.tts.models import EasyMagpieTTSModel, EasyMagpieTTSModelOnlinePO
from nemo.core.classes import ModelPT
from nemo.utils import logging

from nemo_ext.checks import check_flag
from nemo_ext.errors import InputError
from nemo_ext.offload import OffloadedModule, OffloadStats, format_bytes
from nemo_ext.tts.auxiliary_models import AuxiliaryModelOffloader
from nemo_ext.tts.batches import needs_codec
from nemo_ext.tts.options import offload_options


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
        self._in_training_batch = False
        self._epoch_needs_codec = False
        self._reported = OffloadStats()

    @property
    def stats(self) -> dict[str, OffloadStats]:
        """The moves of each offloaded model on this rank, in the trainer run that is under way."""
        return {held.name: held.stats for held in self._held}

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._release()
        if not isinstance(pl_module, EasyMagpieTTSModel):
            logging.info(f"Offloading does nothing: {type(pl_module).__name__} is not an EasyMagpieTTSModel.")
            return
        switches = offload_options(pl_module.cfg) | self._switches
        device = trainer.strategy.root_device
        if device.type == "cpu":
            logging.info("Offloading does nothing: this run is on the CPU, so there is no device memory to free.")
            return
        if AuxiliaryModelOffloader.holds(pl_module):
            return
        if switches["validation_models"] and isinstance(pl_module, EasyMagpieTTSModelOnlinePO):
            logging.info("The validation models stay on the device: online preference optimization trains on them.")
            switches["validation_models"] = False

        # The model's own `setup` comes after a callback's, too late for what it loads to be taken here.
        if hasattr(pl_module, "attach_validation_models"):
            pl_module.attach_validation_models(stage)
        self._offloader = AuxiliaryModelOffloader(pl_module, device)
        if switches["codec"]:
            self._offloader.take_codec(lambda: self._fetch_codec(pl_module))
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
        return self._offloader.held if self._offloader else []

    def _fetch_codec(self, model: LightningModule) -> None:
        assert self._codec is not None
        if model.device.type != "cpu":
            self._codec.upload()
        elif self._codec.on_device:  # Lightning has taken the model off the device before the last hooks.
            self._codec.evict()
        self._epoch_needs_codec = self._epoch_needs_codec or self._in_training_batch

    def _evict_idle_codec(self) -> None:
        if self._codec and self._codec.on_device and not self._epoch_needs_codec:
            self._codec.evict()

    def _refuse_use_in_training(self, held: OffloadedModule) -> None:
        # An ASR model would otherwise just run on the CPU, slowly and without a word.
        if self._in_training_batch and not held.on_device:
            raise InputError(
                f"a training step ran {held.name}, which is on the host outside validation; "
                "set model.offload.validation_models=false."
            )

    def _release(self) -> None:
        offloader, self._offloader = self._offloader, None
        self._in_training_batch = self._epoch_needs_codec = False
        self._reported = OffloadStats()
        if offloader:
            offloader.release()
