"""Lightning's `callbacks_factory` entry point. Every Trainer calls it, so it stays light until it has work."""

import os
import sys
from typing import Any

from nemo_ext.checks import closest
from nemo_ext.collection import CLASSES
from nemo_ext.errors import InputError
from nemo_ext.replacements import PREFIX, REPLACEMENTS, Replacement
from nemo_ext.switch.choices import VARIABLE as SWITCH
from nemo_ext.switch.choices import choices_from_environment

VARIABLE = "NEMO_EXT_CALLBACKS"


def callbacks_from_environment() -> list[Any]:
    """What `NEMO_EXT` and `NEMO_EXT_CALLBACKS` ask for, and a check on a Hydra recipe that names our modules."""
    callbacks: list[Any] = []
    if (choices := choices_from_environment()) is not None:
        from nemo_ext.switch.callbacks import Accelerate

        callbacks.append(switch := Accelerate())
        switch.choices = choices.checked(SWITCH)
    if path := os.environ.get(VARIABLE):
        from nemo_ext.switch.unused import MarkUsed

        warning = f"{VARIABLE} did nothing: this script never ran its Trainer. NEMO_EXT=1 also acts without one."
        callbacks += [*_listed_callbacks(path), MarkUsed(VARIABLE, warning)]
    if named := _modules_in_the_recipe():
        from nemo_ext.switch.unused import IgnoredTargets

        callbacks.append(IgnoredTargets(named))
    return callbacks


def _modules_in_the_recipe() -> list[Replacement]:
    hydra_config = sys.modules.get("hydra.core.hydra_config")
    if hydra_config is None or not hydra_config.HydraConfig.initialized():
        return []

    from omegaconf import OmegaConf

    recipe = hydra_config.HydraConfig.get()._get_root()
    return [
        each
        for each in REPLACEMENTS
        if OmegaConf.select(recipe, f"model.{each.config_key}._target_", throw_on_resolution_failure=False)
        == each.target
    ]


def _listed_callbacks(path: str) -> list[Any]:
    from lightning.pytorch import Callback
    from nemo.core.classes.common import safe_instantiate

    from nemo_ext.config_files import read_yaml

    try:
        entries = read_yaml(path)
    except InputError as error:
        raise InputError(f"{VARIABLE}: {error}") from None
    # The list may stand alone or where a recipe keeps it.
    for key in ("trainer", "callbacks"):
        if isinstance(entries, dict) and key in entries:
            entries = entries[key]
    if not isinstance(entries, list) or not all(isinstance(entry, dict) and "_target_" in entry for entry in entries):
        raise InputError(
            f"{VARIABLE}: {path} must hold a list of entries like `- _target_: nemo.collections.ext.FastFrontEnd`."
        )
    for target in (str(entry["_target_"]) for entry in entries):
        # NeMo would call a misspelt name unsafe.
        if target.startswith((PREFIX, "nemo_ext.")) and target.removeprefix(PREFIX) not in CLASSES:
            guess = closest(target.rpartition(".")[2], CLASSES)
            raise InputError(f"{VARIABLE}: {path} lists {target}, which is unknown; did you mean {PREFIX}{guess}?")
    callbacks = [safe_instantiate(entry) for entry in entries]
    for entry, callback in zip(entries, callbacks, strict=True):
        if not isinstance(callback, Callback):
            raise InputError(f"{VARIABLE}: {path} lists {entry['_target_']}, which is not a callback; remove it.")
    return callbacks
