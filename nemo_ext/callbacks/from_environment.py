"""Lightning's `callbacks_factory` entry point. Every Trainer calls it, so it stays light until it has work."""

import os
from typing import Any

from nemo_ext.checks import closest
from nemo_ext.collection import CLASSES
from nemo_ext.errors import InputError
from nemo_ext.replacements import PREFIX

VARIABLE = "NEMO_EXT_CALLBACKS"


def callbacks_from_environment() -> list[Any]:
    """Build the callbacks listed in the YAML file that `NEMO_EXT_CALLBACKS` names."""
    path = os.environ.get(VARIABLE)
    if not path:
        return []

    from lightning.pytorch import Callback
    from nemo.core.classes.common import safe_instantiate

    from nemo_ext.formats.config_files import read_yaml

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
