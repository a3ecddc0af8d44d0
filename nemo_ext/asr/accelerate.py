"""Swapping our modules into a model that is already built."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

from nemo.collections.asr.modules import AudioToMelSpectrogramPreprocessor, SpectrogramAugmentation
from nemo.core.classes import ModelPT
from nemo.utils import logging
from omegaconf import OmegaConf, open_dict
from torch.nn import Module

from nemo_ext.asr.featurizer import FusedFilterbankFeatures
from nemo_ext.asr.preprocessor import FusedMelPreprocessor
from nemo_ext.asr.spec_augment import FastSpecAugment
from nemo_ext.collection import PREFIX
from nemo_ext.errors import InputError

Model = TypeVar("Model", bound=ModelPT)

# Stock's submodule, its attribute, and the argument that set it.
_STOCK_MASK_SETTINGS = [
    *(("spec_augment", name, name) for name in ("freq_masks", "time_masks", "freq_width", "time_width", "mask_value")),
    *(("spec_cutout", name, name) for name in ("rect_masks", "rect_time", "rect_freq")),
    ("spec_augment", "use_vectorized_code", "use_vectorized_spec_augment"),
]


def accelerate(model: Model, *, backend: str | None = None, spec_augment: Mapping[str, Any] | None = None) -> Model:
    """Give `model` the fused preprocessor and the fast SpecAugment, in place, and return it.

    Loaded buffers, device, dtype and mode are kept, and `model.cfg` is updated so that a saved model restores as it is.

    Args:
        backend: for both modules; by default `auto`, or what they already have.
        spec_augment: `FastSpecAugment` arguments to set on top of the model's own, such as `{"legacy_mode": True}`.
    """
    shared = {} if backend is None else {"backend": backend}
    swaps = {
        ("preprocessor", "preprocessor"): _fused_preprocessor(model, shared),
        ("spec_augmentation", "spec_augment"): _fast_spec_augment(model, shared | dict(spec_augment or {})),
    }
    if not any(module is not None for module in swaps.values()):
        raise InputError(
            f"{type(model).__name__} has neither a stock mel `preprocessor` nor a stock `spec_augmentation`, "
            "so there is nothing to accelerate."
        )
    if spec_augment and swaps["spec_augmentation", "spec_augment"] is None:
        raise InputError(f"spec_augment options were given, but {type(model).__name__} has no SpecAugment to set.")
    config = model.cfg
    for (attribute, key), module in swaps.items():
        if module is not None and module is not getattr(model, attribute):
            setattr(model, attribute, module.train(getattr(model, attribute).training))
            with open_dict(config):
                config[key] = module._cfg
    model.cfg = config  # the setter also refreshes the hyperparameters that .ckpt files hold
    return model


def _fused_preprocessor(model: ModelPT, options: dict[str, Any]) -> Module | None:
    old = _replaceable(model, "preprocessor", AudioToMelSpectrogramPreprocessor, FusedMelPreprocessor)
    if old is None or (isinstance(old, FusedMelPreprocessor) and not options):
        return old
    new = _build(FusedMelPreprocessor, _config_of(old, model, "preprocessor") | options)
    new.featurizer = FusedFilterbankFeatures(old.featurizer, new.featurizer.backend, new.featurizer._rng)
    new.dtype_sentinel_tensor = old.dtype_sentinel_tensor
    return new


def _fast_spec_augment(model: ModelPT, options: dict[str, Any]) -> Module | None:
    old = _replaceable(model, "spec_augmentation", SpectrogramAugmentation, FastSpecAugment)
    if old is None or (isinstance(old, FastSpecAugment) and not options):
        return old
    config = _config_of(old, model, "spec_augment")
    if not isinstance(old, FastSpecAugment):
        # The module is what runs: a script may have built or changed it without telling the config.
        defaults = inspect.signature(SpectrogramAugmentation.__init__).parameters
        for part, attribute, name in _STOCK_MASK_SETTINGS:
            configured = config.get(name, defaults[name].default)
            running = getattr(getattr(old, part), attribute, 0 if name.endswith("_masks") else configured)
            if running != configured:
                config[name] = running
    return _build(FastSpecAugment, config | options)


def _replaceable(model: ModelPT, attribute: str, *classes: type) -> Any:
    module = getattr(model, attribute, None)
    if module is None or type(module) in classes:
        return module
    logging.warning(f"nemo_ext leaves model.{attribute} as it is: it has no counterpart to {type(module).__name__}.")
    return None


def _config_of(module: Module, model: ModelPT, key: str) -> dict[str, Any]:
    config = getattr(module, "_cfg", None) or model.cfg.get(key) or {}
    return OmegaConf.to_container(config, resolve=True) if OmegaConf.is_config(config) else dict(config)  # type: ignore[return-value]


def _build(cls: type, config: dict[str, Any]) -> Any:
    arguments = {name: value for name, value in config.items() if name != "_target_"}
    module = cls(**arguments)
    module._cfg = OmegaConf.create({"_target_": PREFIX + cls.__name__, **arguments})
    return module
