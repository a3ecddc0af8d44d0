"""Building our modules from a recipe's sections, whether those name stock's classes or ours."""

import inspect
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from nemo_ext.asr.preprocessor import FusedMelPreprocessor
from nemo_ext.asr.spec_augment import FastSpecAugment
from nemo_ext.cli.formats.recipes import section
from nemo_ext.errors import InputError
from nemo_ext.quiet_nemo import explained
from nemo_ext.replacements import BY_FEATURE, Replacement, replacement_for


def preprocessor_of(recipe: DictConfig, origin: str | Path, **changes: Any) -> FusedMelPreprocessor:
    """The recipe's front end, in eval mode and so without dither."""
    module = module_of(BY_FEATURE["front_end"], recipe, origin, **changes)
    if module is None:
        raise InputError(f"{origin} has no model.preprocessor section; give the recipe or .nemo file of the model.")
    return module.eval()


def spec_augment_of(recipe: DictConfig, origin: str | Path) -> FastSpecAugment | None:
    return module_of(BY_FEATURE["spec_augment"], recipe, origin)


def module_of(replacement: Replacement, recipe: DictConfig, origin: str | Path, **changes: Any) -> Any:
    """Our module for `replacement`, with `changes` to its options. None if the recipe has no such section."""
    cls, key = replacement.our_class(), f"model.{replacement.config_key}"
    options = section(recipe, key, origin)
    if options is None:
        return None
    if replacement_for(target := str(options.pop("_target_", replacement.target))) is not replacement:
        raise InputError(f"{origin}: {key} is {target}, but this needs {cls.__name__} or the stock class it replaces.")
    for hydra_key in ("_recursive_", "_convert_", "_partial_"):
        options.pop(hydra_key, None)
    if unknown := options.keys() - inspect.signature(cls.__init__).parameters.keys():
        raise InputError(f"{origin}: {key} has no option {', '.join(sorted(map(str, unknown)))}; check the spelling.")
    if options.get("backend") == "triton":
        raise InputError(
            f"{origin}: {key}.backend=triton needs a GPU, and this command runs on the CPU; add {key}.backend=auto."
        )
    with explained(f"{origin}: cannot build {key}", "check its options"):
        try:
            return cls(**options | changes)
        except ValueError as error:
            raise InputError(f"{origin}: {key}: {error}") from None
