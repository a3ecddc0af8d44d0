"""EasyMagpieTTS with its frozen models off the device until they are needed."""

import copy
from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from nemo.utils import logging
from omegaconf import DictConfig, open_dict

from nemo_ext.errors import InputError
from nemo_ext.replacements import EMTTS_TARGET
from nemo_ext.tts import options
from nemo_ext.tts.codec_record import refuse_codes_of_another_codec
from nemo_ext.tts.lean.recompute import budget_of
from nemo_ext.tts.lean.steps import LeanMethods, why_not_lean
from nemo_ext.tts.offload.placement import PlacementPolicy
from nemo_ext.tts.stock import use_float32_decoder
from nemo_ext.tts.user_speech import UserSpeechEasyMagpieTTSModel
from nemo_ext.tts.validation_models import load_validation_models

_DATA_SECTIONS = ("train_ds", "validation_ds", "test_ds")


class OffloadedEasyMagpieTTSModel(UserSpeechEasyMagpieTTSModel):
    """`EasyMagpieTTSModel` with the same weights and results, less time and device memory, and multi-turn training.

    Options, besides stock's:
        offload.codec, offload.validation_models: whether each is kept on the host until needed. Both default to true.
        lean_steps: whether to use the lean training step and generation. False gives stock's results bit for bit.
        recompute, activation_budget: which layers run again in the backward pass. By default, just enough to fit.
        eval_models.asr, eval_models.speaker, eval_models.whisper: a model name or a local path. They default to
            NeMo's choices, and are loaded when a trainer sets up, never by `restore_from`.
        use_multiturn_dataset, condition_on_user_speech, mask_user_on_loss: train on conversations.

    Example:
        trainer.fit(OffloadedEasyMagpieTTSModel(recipe.model, trainer))
    """

    def __init__(self, cfg: DictConfig, trainer: Trainer | None = None) -> None:
        options.offload_options(cfg)
        options.eval_model_sources(cfg)
        options.wants_lean_steps(cfg)
        budget = budget_of(cfg)

        hidden = ["run_val_inference", "use_utmos"]
        if self._is_model_being_restored():
            # Restoring the codec clears NeMo's "being restored" flag, after which it would open the training data.
            hidden += _DATA_SECTIONS
        cfg = copy.deepcopy(cfg)
        with open_dict(cfg):
            cfg.target = EMTTS_TARGET  # NeMo would write this module's path, which its allow-list refuses to restore.
            held_back = {key: cfg.pop(key) for key in hidden if key in cfg}
        super().__init__(cfg=cfg, trainer=trainer)
        with open_dict(self._cfg):
            self._cfg.update(held_back)
        self.run_val_inference = self._cfg.get("run_val_inference", False)
        self.use_utmos = self._cfg.get("use_utmos", False)
        use_float32_decoder(self)
        for name in _DATA_SECTIONS:
            if name not in hidden:
                refuse_codes_of_another_codec(self, self._cfg.get(name))
        if reason := why_not_lean(self):
            if budget.recompute is True or budget.limit:
                raise InputError(f"model.recompute and model.activation_budget need the lean steps, but {reason}.")
            logging.info(f"Training and generation keep stock's steps: {reason}.")
        else:
            self._lean = LeanMethods(self)

        self._validation_models: dict[str, Any] = {}
        self._random_state_when_built = torch.get_rng_state()

    def get_lhotse_dataloader(self, dataset_cfg: DictConfig, mode: str = "train") -> Any:
        if hasattr(self, "_codec_model"):  # Stock builds the config's own loaders before it has a codec.
            refuse_codes_of_another_codec(self, dataset_cfg)
        return super().get_lhotse_dataloader(dataset_cfg, mode)

    def configure_callbacks(self) -> list[Callback]:
        has_policy = any(isinstance(callback, PlacementPolicy) for callback in self.trainer.callbacks)
        return [] if has_policy else [PlacementPolicy()]

    def attach_validation_models(self, stage: str | None) -> None:
        """Set stock's attributes for the validation models, loading them on the host the first time."""
        if not self.run_val_inference or stage == "predict":
            return
        if not self._validation_models:
            # Stock draws random numbers for their initial weights at the end of `__init__`. To give training the same
            # numbers, draw them here too, unless the generator has been reseeded or used since.
            untouched = torch.equal(torch.get_rng_state(), self._random_state_when_built)
            with nullcontext() if untouched else isolate_rng():
                self._validation_models = load_validation_models(self.cfg, self._trainer)
        for name, model in self._validation_models.items():
            if getattr(self, name, None) is None:
                setattr(self, name, model)

    def setup(self, stage: str | None = None) -> None:
        self.attach_validation_models(stage)
        super().setup(stage)

    def teardown(self, stage: str) -> None:
        # Left attached, they would follow `model.cuda()` into inference.
        for name in self._validation_models:
            if hasattr(self, name):
                delattr(self, name)
        super().teardown(stage)
