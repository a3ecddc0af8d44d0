"""Swapping our modules into a model that is already built."""

from collections.abc import Mapping
from typing import Any, TypeVar

from nemo.core.classes import ModelPT
from nemo.utils import logging
from omegaconf import OmegaConf, open_dict
from torch.nn import Module

from nemo_ext.errors import InputError
from nemo_ext.replacements import REPLACEMENTS, Options, Replacement

Model = TypeVar("Model", bound=ModelPT)


def accelerate(model: Model, *, backend: str | None = None, spec_augment: Mapping[str, Any] | None = None) -> Model:
    """Give `model` the fused preprocessor and the fast SpecAugment, in place, and return it.

    Loaded buffers, device, dtype and mode are kept, and `model.cfg` is updated so that a saved model restores as it is.

    Args:
        backend: for both modules; by default `auto`, or what they already have.
        spec_augment: `FastSpecAugment` arguments to set on top of the model's own, such as `{"legacy_mode": True}`.

    Example:
        model = accelerate(ASRModel.restore_from("model.nemo"))
    """
    shared = {} if backend is None else {"backend": backend}
    own = {"spec_augment": dict(spec_augment or {})}
    chosen = [each for each in REPLACEMENTS if each.by_default and _is_replaceable(model, each)]
    if not chosen:
        raise InputError(
            f"{type(model).__name__} has neither a stock mel `preprocessor` nor a stock `spec_augmentation`, "
            "so there is nothing to accelerate."
        )
    if spec_augment and not any(each.feature == "spec_augment" for each in chosen):
        raise InputError(f"spec_augment options were given, but {type(model).__name__} has no SpecAugment to set.")
    # All are built before any is set, so that a bad option leaves the model as it was.
    modules = {each: build_replacement(model, each, shared | own.get(each.feature, {})) for each in chosen}
    config = model.cfg
    for replacement, module in modules.items():
        if module is not getattr(model, replacement.attribute):
            setattr(model, replacement.attribute, module)
            with open_dict(config):
                config[replacement.config_key] = module._cfg
    model.cfg = config  # the setter also refreshes the hyperparameters that .ckpt files hold
    return model


def build_replacement(model: ModelPT, replacement: Replacement, changes: Options) -> Module:
    """Our module for the one in `model`, which is left as it is. `changes` are options to set on top of its own."""
    old, our_class = getattr(model, replacement.attribute), replacement.our_class()
    if isinstance(old, our_class) and not changes:
        return old
    options = our_class.running_options(old, _configured_options(old, model, replacement)) | changes
    new = our_class.replacing(old, options)
    new._cfg = OmegaConf.create({"_target_": replacement.target, **options})
    return new


def _is_replaceable(model: ModelPT, replacement: Replacement) -> bool:
    module = getattr(model, replacement.attribute, None)
    if module is None:
        return False
    if type(module) in (replacement.stock_class(), replacement.our_class()):
        return True
    logging.warning(
        f"nemo_ext leaves model.{replacement.attribute} as it is: it has no counterpart to {type(module).__name__}."
    )
    return False


def _configured_options(module: Module, model: ModelPT, replacement: Replacement) -> Options:
    config: Any = getattr(module, "_cfg", None) or model.cfg.get(replacement.config_key) or {}
    if OmegaConf.is_config(config):
        config = OmegaConf.to_container(config, resolve=True)
    return {name: value for name, value in config.items() if name != "_target_"}
