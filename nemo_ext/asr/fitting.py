"""Swapping in every module that fits a model, and that agrees with stock's."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from nemo.utils import logging
from torch.nn import Module

from nemo_ext.asr.heads import why_padding_matters
from nemo_ext.asr.known_stock import unknown_members
from nemo_ext.asr.outcomes import Outcomes
from nemo_ext.asr.replacing import build_replacement, install
from nemo_ext.replacements import REPLACEMENTS, Replacement


def fit_replacements(
    model: Module, outcomes: Outcomes, *, all_ranks_agree: Callable[[bool], bool] = lambda decision: decision
) -> None:
    """Decide each module that `outcomes` has not. The config is left alone.

    Args:
        all_ranks_agree: whether a decision holds on every rank. Ranks with different modules could wait for each other
            in different collectives.
    """
    for replacement in REPLACEMENTS:
        feature = replacement.feature
        if type(getattr(model, replacement.attribute, None)) is replacement.our_class():
            outcomes.turn_on(feature, "already in the model")
        elif not outcomes.undecided([feature]):
            continue
        elif reason := why_not_replaceable(model, replacement):
            outcomes.skip(feature, reason)
        else:
            module, failure = _checked_replacement(model, replacement)
            if all_ranks_agree(module is not None):
                install(model, replacement, module)
                outcomes.turn_on(feature, replacement.name)
            else:
                failure = failure or "its check failed on another rank"
                logging.warning(f"nemo_ext keeps stock's model.{replacement.attribute}: {failure}.")
                outcomes.leave_off(feature, failure)


def why_not_replaceable(model: Module, replacement: Replacement) -> str | None:
    module, stock_class = getattr(model, replacement.attribute, None), replacement.stock_class()
    if module is None:
        return f"the model has no {replacement.attribute}"
    if not isinstance(module, Module) or type(module) is not stock_class:
        return f"model.{replacement.attribute} is a {type(module).__name__}, not a {stock_class.__name__}"
    if unknown := unknown_members(stock_class):
        return f"this NeMo's {stock_class.__name__} has {', '.join(unknown)}, which we do not know"
    if _is_customised(module):
        return f"model.{replacement.attribute} has hooks or replaced methods, which ours would bypass"
    if replacement.feature == "encoder" and (reason := why_padding_matters(model)):
        return reason
    return replacement.our_class().why_no_gain(module, model)


def _is_customised(module: Module) -> bool:
    has_hooks = any(part._forward_hooks or part._forward_pre_hooks or part._backward_hooks for part in module.modules())
    return has_hooks or any(inspect.isfunction(getattr(type(module), name, None)) for name in vars(module))


def _checked_replacement(model: Module, replacement: Replacement) -> tuple[Any, str]:
    """Our module, or None and why it cannot be trusted."""
    stock = getattr(model, replacement.attribute)
    try:
        # A buffer made in inference mode could not be trained with later.
        with isolate_rng(), torch.inference_mode(False):
            module = build_replacement(model, replacement, {})
            module.connect(model)
            module.check_against(stock)
    except Exception as error:  # Stock would run this job, so nothing here may stop it.
        verdict = "differs from stock's" if isinstance(error, AssertionError) else "does not work here"
        return None, f"{replacement.name} {verdict} ({type(error).__name__}: {' '.join(str(error).split()):.200})"
    # `change_vocabulary` and streaming copy this into the model's config, which must stay stock's.
    module._cfg._target_ = replacement.stock_targets[0]
    return module, ""
