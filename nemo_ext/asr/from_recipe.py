"""Building our two modules from a recipe's sections, whether those name stock's classes or ours."""

import inspect
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from nemo_ext.asr.preprocessor import FusedMelPreprocessor
from nemo_ext.asr.spec_augment import FastSpecAugment
from nemo_ext.collection import PREFIX
from nemo_ext.errors import InputError
from nemo_ext.recipes import section
from nemo_ext.targets import fast_target


def preprocessor_of(recipe: DictConfig, origin: str | Path, **changes: Any) -> FusedMelPreprocessor:
    """In eval mode, so without dither."""
    module = _build(FusedMelPreprocessor, recipe, "model.preprocessor", origin, changes)
    if module is None:
        raise InputError(f"{origin} has no model.preprocessor section; give the recipe or .nemo file of the model.")
    return module.eval()


def spec_augment_of(recipe: DictConfig, origin: str | Path) -> FastSpecAugment | None:
    return _build(FastSpecAugment, recipe, "model.spec_augment", origin, {})


def _build(cls: type, recipe: DictConfig, key: str, origin: str | Path, changes: dict[str, Any]) -> Any:
    options = section(recipe, key, origin)
    if options is None:
        return None
    ours = PREFIX + cls.__name__
    if fast_target(target := str(options.pop("_target_", ours))) != ours:
        raise InputError(f"{origin}: {key} is {target}, but this needs {cls.__name__} or the stock class it replaces.")
    if unknown := options.keys() - inspect.signature(cls.__init__).parameters.keys():  # type: ignore[misc]
        raise InputError(f"{origin}: {key} has no option {', '.join(sorted(map(str, unknown)))}; check the spelling.")
    try:
        return cls(**options | changes)
    except ValueError as error:
        raise InputError(f"{origin}: {key}: {error}") from None
