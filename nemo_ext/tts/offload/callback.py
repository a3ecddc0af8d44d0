"""TTS offloading for scripts that hard-code the model class."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch.utilities.seed import isolate_rng
from nemo.utils import logging
from torch import nn

from nemo_ext.errors import InputError
from nemo_ext.replacements import EMTTS_TARGET
from nemo_ext.switch.unused import refuse_an_ignored_model_class
from nemo_ext.switch.yaml_callback import YamlCallback
from nemo_ext.tts.model import OffloadedEasyMagpieTTSModel
from nemo_ext.tts.offload.auxiliary_models import AuxiliaryModelOffloader
from nemo_ext.tts.offload.placement import PlacementPolicy
from nemo_ext.tts.options import chosen_eval_models
from nemo_ext.tts.stock import EasyMagpieTTSModel, EasyMagpieTTSModelOnlinePO, has_multi_turn
from nemo_ext.tts.validation_models import load_validation_models


class OffloadAuxiliaryModels(PlacementPolicy, YamlCallback):
    """Keeps the codec and validation models of any `EasyMagpieTTSModel` on the host until they are needed.

    It does the same for a `MagpieTTSModel`'s codec, and swaps in the validation models that `model.eval_models` names.

    Args:
        codec: whether to offload the codec. By default `model.offload.codec` says, and that defaults to true.
        validation_models: the same for the validation models and `model.offload.validation_models`.

    Example:
        Trainer(callbacks=[OffloadAuxiliaryModels(codec=False)]).fit(model)
    """

    def _prepare(self, model: Any, undo: ExitStack) -> None:
        if isinstance(model, EasyMagpieTTSModel) and not isinstance(model, OffloadedEasyMagpieTTSModel):
            _refuse_options_of_our_class(model)
            if not AuxiliaryModelOffloader.holds(model):
                _swap_validation_models(model, undo)


def _refuse_options_of_our_class(model: EasyMagpieTTSModel) -> None:
    kind = type(model)
    if kind is EasyMagpieTTSModel and not has_multi_turn(kind) and model.cfg.get("use_multiturn_dataset"):
        raise InputError(
            "This NeMo's EasyMagpieTTSModel ignores model.use_multiturn_dataset, and the callback only moves "
            f"models. Remove the option, or train {EMTTS_TARGET}."
        )
    refuse_an_ignored_model_class(model)


def _swap_validation_models(model: EasyMagpieTTSModel, undo: ExitStack) -> None:
    if isinstance(model, EasyMagpieTTSModelOnlinePO) and model.cfg.get("eval_models"):
        message = (
            "preference optimization does not read model.eval_models; remove it, and name the models with "
            "model.reward_asr_model_name and model.speaker_verification_model_name."
        )
        if chosen_eval_models(model.cfg):
            raise InputError(message)
        logging.warning(message)
    elif chosen_eval_models(model.cfg):
        with isolate_rng():  # Building them draws weights.
            chosen = load_validation_models(model.cfg, model._trainer)
        for name, part in chosen.items():
            original = getattr(model, name, None)
            undo.callback(setattr, model, name, original.cpu() if isinstance(original, nn.Module) else original)
            setattr(model, name, part)
