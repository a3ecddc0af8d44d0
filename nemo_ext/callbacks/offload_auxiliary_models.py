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

    Example:
        Trainer(callbacks=[OffloadAuxiliaryModels(codec=False)]).fit(model)
    """

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        is_single_turn_stock = type(pl_module) is EasyMagpieTTSModel and not has_multi_turn(EasyMagpieTTSModel)
        if is_single_turn_stock and pl_module.cfg.get("use_multiturn_dataset"):
            raise InputError(
                "This NeMo's EasyMagpieTTSModel ignores model.use_multiturn_dataset, and the callback only moves "
                "models. Remove the option, or train nemo.collections.ext.OffloadedEasyMagpieTTSModel."
            )
        super().setup(trainer, pl_module, stage)
