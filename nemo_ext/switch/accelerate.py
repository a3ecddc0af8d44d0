"""`accelerate`: the effect of the `_target_` lines, config included, on a model that is already built."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from nemo.core.classes import ModelPT
from nemo.utils import logging
from omegaconf import DictConfig, OmegaConf, open_dict

from nemo_ext.errors import InputError
from nemo_ext.replacements import ALL, BY_FEATURE, REPLACEMENTS, Options, Replacement, replacements_named
from nemo_ext.switch.guard import Swappable
from nemo_ext.switch.outcomes import Outcomes
from nemo_ext.switch.swap import class_reason, swap_modules, unchanged_on_error

Model = TypeVar("Model", bound=ModelPT)


def accelerate(
    model: Model,
    *,
    backend: str | None = None,
    spec_augment: Mapping[str, Any] | None = None,
    modules: str | Sequence[str] | None = None,
) -> Model:
    """Give `model` our modules, in place, and return it. By default those are the preprocessor and SpecAugment.

    Each stays the same object, with its hooks and buffers. `model.cfg` is updated so that a saved model restores as it
    is. After an error the model is as it was.

    Args:
        backend: for each module; by default `auto`, or what they already have.
        spec_augment: `FastSpecAugment` arguments to set on top of the model's own, such as `{"legacy_mode": True}`.
        modules: `all` for every one that fits, or any of `front_end`, `spec_augment`, `encoder` and `joint`, which
            must fit. Each is first compared with stock's, on the model's device.

    Example:
        model = accelerate(ASRModel.restore_from("model.nemo"), modules="all")
    """
    shared: Options = {} if backend is None else {"backend": backend}
    options = dict.fromkeys(BY_FEATURE, shared) | {"spec_augment": shared | dict(spec_augment or {})}
    with unchanged_on_error(model):
        chosen = _take_over_the_defaults(model) if modules is None else _swap_those_that_fit(model, modules, shared)
        if not chosen:
            raise InputError(
                f"{type(model).__name__} has no stock module that fits, so there is nothing to accelerate."
            )
        if spec_augment and BY_FEATURE["spec_augment"] not in chosen:
            raise InputError(f"spec_augment options were given, but {type(model).__name__} has no SpecAugment to set.")
        sections = {}
        for row in chosen:
            module = getattr(model, row.attribute)
            if module.is_switched:
                module.make_own()
            module.set_options(options[row.feature])
            section = _section_of(model, row)
            sections[row] = section | module.running_options(section) | options[row.feature] | {"_target_": row.target}
    config = model.cfg
    for row, section in sections.items():
        with open_dict(config):
            config[row.config_key] = section
        # `change_vocabulary` and streaming build new modules from the module's own copy.
        getattr(model, row.attribute)._cfg = OmegaConf.create(section, parent=config)
        # The `cfg` setter refreshes this too, but resolves every section, even those that stock never reads.
        if isinstance(initial := vars(model).get("_hparams_initial", {}).get("cfg"), dict):
            initial[row.config_key] = OmegaConf.to_container(config[row.config_key], resolve=True)
    return model


def _take_over_the_defaults(model: ModelPT) -> list[Replacement]:
    chosen = []
    for row in REPLACEMENTS:
        if row.by_default and (module := getattr(model, row.attribute, None)) is not None:
            if reason := class_reason(model, row):
                logging.warning(f"nemo_ext leaves model.{row.attribute} as it is: {reason}.")
                continue
            if not isinstance(module, Swappable):
                row.our_class().take_over(module)
            chosen.append(row)
    return chosen


def _swap_those_that_fit(model: ModelPT, modules: str | Sequence[str], options: Options) -> list[Replacement]:
    names = [modules] if isinstance(modules, str) else list(modules)
    wanted = replacements_named(names)
    outcomes = Outcomes(required=set(names) - {ALL})
    for row in set(REPLACEMENTS) - set(wanted):
        outcomes.leave_off(row.feature, "not asked for")
    for row in wanted:  # Only a module in its usual place has a section of the config.
        if not isinstance(getattr(model, row.attribute, None), row.stock_class()):
            outcomes.skip(row.feature, str(class_reason(model, row)))
    swap_modules(model, outcomes, dict.fromkeys(BY_FEATURE, options), backward=True)
    outcomes.log(BY_FEATURE)
    return [row for row in wanted if isinstance(getattr(model, row.attribute, None), Swappable)]


def _section_of(model: ModelPT, row: Replacement) -> Options:
    """The module's config. A replaced front end has it on the module; NeMo keeps the others' in `model.cfg`."""
    own, in_model = getattr(getattr(model, row.attribute), "_cfg", None), model.cfg.get(row.config_key)
    section: Any = (own or in_model if row.by_default else in_model or own) or {}
    if isinstance(section, DictConfig):
        section = OmegaConf.to_container(section)
    section = {**section, **(section.get("params") or {})}  # Old checkpoints have `cls` and `params`.
    return {name: value for name, value in section.items() if name not in ("cls", "params")}
