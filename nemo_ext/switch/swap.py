"""The one swap: each module that fits gets our class in place, so whatever holds it keeps working."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from nemo.core.classes import ModelPT
from nemo.core.classes.mixins.adapter_mixins import get_registered_adapter
from nemo.utils import logging
from torch import nn

from nemo_ext.replacements import REPLACEMENTS, Options, Replacement
from nemo_ext.switch.choices import DEFAULTS
from nemo_ext.switch.first_call import decided
from nemo_ext.switch.guard import Swappable
from nemo_ext.switch.outcomes import Outcomes
from nemo_ext.switch.watch import full_name, has_global_hooks, has_hooks


def swap_modules(
    model: Any,
    outcomes: Outcomes,
    options: Mapping[str, Options],
    *,
    backward: bool | None,
    keeps_hooked: bool = False,
) -> None:
    """Swap or skip each undecided module. The config is left alone, and an error leaves the model as it was.

    Args:
        backward: whether the comparison with stock covers gradients. None puts the comparison off until
            a call needs it, so a job that has nothing to gain pays nothing.
        keeps_hooked: whether a hooked module keeps our class, so that it runs our code once the hook is removed.
    """
    with unchanged_on_error(model):
        for row in REPLACEMENTS:
            is_undecided, chosen = outcomes.undecided([row.feature]), options.get(row.feature, {})
            notes, reasons = [], {}
            for holder, place in places(model, row):
                module: Any = getattr(holder, place.attribute, None)
                if isinstance(module, Swappable) and not module.is_switched:
                    module.set_options(chosen if is_undecided else {})
                    notes.append("already in the model")
                elif not is_undecided:
                    continue
                elif reason := swap_module(holder, place, chosen, backward, keeps_hooked):
                    reasons[place.attribute] = reason
                else:
                    notes += [row.name, *(f"{name}={value}" for name, value in chosen.items()), module.note()]
                if isinstance(module, nn.Module):
                    decided[module] = type(module)
            if notes:
                notes += [f"but not {name}, where {reason}" for name, reason in reasons.items()]
                outcomes.turn_on(row.feature, ", ".join(dict.fromkeys(filter(None, notes))))
            elif reasons:
                outcomes.skip(row.feature, next(iter(reasons.values())))


def places(model: Any, row: Replacement) -> list[tuple[Any, Replacement]]:
    """Each parent of a module that `row` replaces, with a copy of `row` whose `attribute` is the child's name."""
    return (list(_places_within(model, row)) if row.is_anywhere else []) or [(model, row)]


def _places_within(holder: nn.Module, row: Replacement) -> Iterator[tuple[Any, Replacement]]:
    """Skips a frozen NeMo model inside another: it is a teacher or a validation model, and may be offloaded."""
    for name, child in holder.named_children():
        if isinstance(child, row.stock_class()):
            yield holder, dataclasses.replace(row, attribute=name)
        elif not (isinstance(holder, ModelPT) and isinstance(child, ModelPT)) or _trains(child):
            yield from _places_within(child, row)


def _trains(model: nn.Module) -> bool:
    return any(weight.requires_grad for weight in model.parameters())


def keep_stock(model: Any, row: Replacement) -> None:
    """Leave a module stock's for good, going back if the switch has swapped it."""
    for holder, place in places(model, row):
        if isinstance(module := getattr(holder, place.attribute, None), nn.Module):
            if isinstance(module, Swappable) and module.is_switched:
                module.go_back()
            decided[module] = type(module)


def class_reason(model: Any, row: Replacement) -> str | None:
    """Why the module at `row.attribute` cannot be given our class, if it cannot."""
    module, stock_class = getattr(model, row.attribute, None), row.stock_class()
    if module is None:
        return f"the model has no {row.attribute}"
    with_adapters = getattr(get_registered_adapter(stock_class), "adapter_class", None)
    if type(module) not in (stock_class, with_adapters) and not isinstance(module, Swappable):
        return f"model.{row.attribute} is a {full_name(type(module))}, not NeMo's {stock_class.__name__}"
    return f"model.{row.attribute}.forward has been replaced" if "forward" in vars(module) else None


@contextmanager
def unchanged_on_error(model: Any) -> Iterator[None]:
    modules = [getattr(holder, place.attribute, None) for row in REPLACEMENTS for holder, place in places(model, row)]
    parts = [part for each in modules if isinstance(each, nn.Module) for part in (each, *each.children())]
    classes = [(part, type(part)) for part in parts]
    tables: list[Any] = [table for part in parts for table in (vars(part), part._modules, part._buffers)]
    contents = [dict(table) for table in tables]
    try:
        yield
    except BaseException:
        for part, kind in classes:
            part.__class__ = kind
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
        raise


def swap_module(
    model: Any, row: Replacement, options: Options, backward: bool | None, keeps_hooked: bool = False
) -> str | None:
    """None if the module is now ours, or why it is stock's."""
    if reason := class_reason(model, row):
        keep_stock(model, row)
        return reason
    module = getattr(model, row.attribute)
    if not isinstance(module, Swappable):
        row.our_class().take_over(module)
        options = DEFAULTS.get(row.feature, {}) | options
    module.set_options(options)
    companions = [module.loss_in(model)] if row.feature == "joint" else []
    reason = module.guard.unsupported_reason(module, *companions)
    if reason is None and backward is not None:
        device = next(chain(module.parameters(), module.buffers(), model.parameters()), torch.empty(0)).device
        reason = module.guard.mismatch(device, backward) or module.checks.kernel_failure(module, device)
        if reason:
            logging.warning(f"nemo_ext keeps stock's model.{row.attribute}: {reason}.")
    if reason and keeps_hooked and (has_global_hooks() or any(map(has_hooks, module.modules()))):
        return f"for now, since {reason}"
    if reason:
        module.go_back()
    return reason
