"""Swapping our modules into a model that is already built."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from nemo.core.classes import ModelPT
from nemo.utils import logging
from omegaconf import open_dict

from nemo_ext.asr.fitting import fit_replacements
from nemo_ext.asr.outcomes import Outcomes
from nemo_ext.asr.replacing import build_replacement, install
from nemo_ext.errors import InputError
from nemo_ext.replacements import ALL, BY_FEATURE, REPLACEMENTS, Options, Replacement, replacements_named

Model = TypeVar("Model", bound=ModelPT)


def accelerate(
    model: Model,
    *,
    backend: str | None = None,
    spec_augment: Mapping[str, Any] | None = None,
    modules: str | Sequence[str] | None = None,
) -> Model:
    """Give `model` our modules, in place, and return it. By default those are the preprocessor and SpecAugment.

    Loaded buffers, device, dtype and mode are kept, and `model.cfg` is updated so that a saved model restores as it is.

    Args:
        backend: for each module; by default `auto`, or what they already have.
        spec_augment: `FastSpecAugment` arguments to set on top of the model's own, such as `{"legacy_mode": True}`.
        modules: `all` for every one that fits, or any of `front_end`, `spec_augment`, `encoder` and `joint`, which
            must fit. Each is first compared with stock's, on the model's device.

    Example:
        model = accelerate(ASRModel.restore_from("model.nemo"), modules="all")
    """
    if modules is None:
        chosen = [each for each in REPLACEMENTS if each.by_default and _is_replaceable(model, each)]
    else:
        chosen = _swap_those_that_fit(model, modules)
    if not chosen:
        raise InputError(f"{type(model).__name__} has no stock module that fits, so there is nothing to accelerate.")
    if spec_augment and BY_FEATURE["spec_augment"] not in chosen:
        raise InputError(f"spec_augment options were given, but {type(model).__name__} has no SpecAugment to set.")
    shared: Options = {} if backend is None else {"backend": backend}
    own = {"spec_augment": dict(spec_augment or {})}
    # All are built before any is set, so that a bad option leaves the model as it was.
    built = {each: build_replacement(model, each, shared | own.get(each.feature, {})) for each in chosen}
    config = model.cfg
    for replacement, module in built.items():
        install(model, replacement, module)
        if hasattr(module, "_cfg"):
            with open_dict(config), open_dict(module._cfg):
                module._cfg._target_ = replacement.target
                config[replacement.config_key] = module._cfg
    model.cfg = config  # the setter also refreshes the hyperparameters that .ckpt files hold
    return model


def _swap_those_that_fit(model: ModelPT, modules: str | Sequence[str]) -> list[Replacement]:
    names = [modules] if isinstance(modules, str) else list(modules)
    wanted = replacements_named(names)
    outcomes = Outcomes(required=set(names) - {ALL})
    for replacement in set(REPLACEMENTS) - set(wanted):
        outcomes.leave_off(replacement.feature, "not asked for")
    fit_replacements(model, outcomes)
    outcomes.log(BY_FEATURE)
    return [each for each in wanted if type(getattr(model, each.attribute, None)) is each.our_class()]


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
