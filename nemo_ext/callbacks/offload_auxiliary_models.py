"""EasyMagpieTTS offloading for scripts that hard-code the model class."""

from typing import Any

from lightning.pytorch import Trainer
from nemo.collections.tts.models import EasyMagpieTTSModel

from nemo_ext.callbacks.base import YamlCallback
from nemo_ext.errors import InputError
from nemo_ext.tts.model import has_multi_turn
from nemo_ext.tts.placement import PlacementPolicy


class OffloadAuxiliaryModels(PlacementPolicy, YamlCallback):
    """Keeps the codec and validation models of any `EasyMagpieTTSModel` on the host until they are needed.

    Args:
        codec: whether to offload the codec. By default `model.offload.codec` says, and that defaults to true.
        validation_models: the same for the validation models and `model.offload.validation_models`.
    """

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if type(pl_module) is EasyMagpieTTSModel:
            ours = ["eval_models", *([] if has_multi_turn(EasyMagpieTTSModel) else ["use_multiturn_dataset"])]
            if ignored := [f"model.{key}" for key in ours if pl_module.cfg.get(key)]:
                raise InputError(
                    f"NeMo's EasyMagpieTTSModel ignores {', '.join(ignored)}, and this callback only moves models. "
                    "Remove them, or train nemo.collections.ext.OffloadedEasyMagpieTTSModel."
                )
        super().setup(trainer, pl_module, stage)
