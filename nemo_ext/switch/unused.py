"""Telling the user of what was set up and does not run."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from nemo.core import ModelPT
from nemo.utils import logging
from torch.nn import Module

from nemo_ext.errors import InputError
from nemo_ext.replacements import EMTTS_TARGET, PREFIX, Replacement
from nemo_ext.switch import idle
from nemo_ext.switch.choices import VARIABLE
from nemo_ext.switch.guard import Swappable


def warn_of_idle_modules(model: Module) -> None:
    """Call this after a training step."""
    for name, module in model.named_children():
        if isinstance(module, Swappable) and not module.guard.was_called:
            logging.warning(
                f"nemo_ext: the training step never called model.{name}, so that {type(module).__name__} does "
                f"nothing. {VARIABLE}=1 swaps the modules that do run."
            )


class IgnoredTargets(Callback):
    """Warns of `_target_` lines that the script ignores, as one that loads its model from a file does."""

    def __init__(self, named: list[Replacement]) -> None:
        self._named = [(each.config_key, each.attribute, each.name) for each in named]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for key, attribute, name in self._named:
            if hasattr(pl_module, attribute) and not isinstance(getattr(pl_module, attribute), Swappable):
                logging.warning(
                    f"nemo_ext: the recipe's model.{key} names {name}, but this script does not train with it: "
                    f"model.{attribute} is a {type(getattr(pl_module, attribute)).__name__}. Use {VARIABLE}=1 instead."
                )


def refuse_an_ignored_model_class(model: Any) -> None:
    """NeMo's EasyMagpieTTS script builds stock's class whatever the recipe names."""
    name = EMTTS_TARGET.removeprefix(PREFIX)
    is_named = isinstance(model, ModelPT) and model.cfg.get("target") == EMTTS_TARGET
    if is_named and not any(base.__name__ == name for base in type(model).__mro__):
        raise InputError(
            f"model.target is {EMTTS_TARGET}, but this script built {type(model).__name__}, so the saved .nemo would "
            "name a class that did not train it. Remove model.target, or use a script that reads it."
        )


class MarkUsed(Callback):
    """Notes that the Trainer which got the callbacks of `name` has run."""

    def __init__(self, name: str, warning: str) -> None:
        self._name = name
        idle.warn_unless_used(name, warning)

    def __getstate__(self) -> dict[str, Any]:
        idle.mark_used(self._name)  # A strategy that spawns its ranks runs a copy.
        return vars(self)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        idle.mark_used(self._name)
