"""The one swap: each module that fits gets our class in place, so whatever holds it keeps working."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from nemo.utils import logging
from torch import nn

from nemo_ext.replacements import REPLACEMENTS, Options, Replacement
from nemo_ext.switch.first_call import decided
from nemo_ext.switch.guard import StandsIn
from nemo_ext.switch.outcomes import Outcomes
from nemo_ext.switch.padding import head_reason
from nemo_ext.switch.watch import full_name


def swap_modules(model: Any, outcomes: Outcomes, options: Mapping[str, Options], *, backward: bool | None) -> None:
    """Decide each module that `outcomes` has not. The config is left alone, and an error leaves the model as it was.

    Args:
        backward: whether the comparison with stock covers gradients. With None it waits for the first call that needs
            it, so a job that has nothing to gain pays nothing.
    """
    rows = [row for row in REPLACEMENTS if outcomes.undecided([row.feature])]
    with unchanged_on_error(model):
        for row in REPLACEMENTS:
            module, chosen = getattr(model, row.attribute, None), options.get(row.feature, {})
            if isinstance(module, StandsIn) and not module.is_switched:
                module.set_options(chosen if row in rows else {})
                outcomes.turn_on(row.feature, "already in the model")
            elif row in rows and (reason := swap_module(model, row, chosen, backward)):
                outcomes.skip(row.feature, reason)
            elif row in rows:
                notes = [row.name, *(f"{name}={value}" for name, value in chosen.items()), module.note()]  # type: ignore[union-attr]
                outcomes.turn_on(row.feature, ", ".join(filter(None, notes)))
            if isinstance(module, nn.Module) and (row in rows or isinstance(module, StandsIn)):
                decided[module] = type(module)


def keep_stock(model: Any, row: Replacement) -> None:
    """Leave a module stock's for good, going back if the switch has swapped it."""
    if isinstance(module := getattr(model, row.attribute, None), nn.Module):
        if isinstance(module, StandsIn) and module.is_switched:
            module.go_back()
        decided[module] = type(module)


def class_reason(model: Any, row: Replacement) -> str | None:
    """Why the model has no module here whose class we can take over."""
    module, stock_class = getattr(model, row.attribute, None), row.stock_class()
    if module is None:
        return f"the model has no {row.attribute}"
    if type(module) is not stock_class and not isinstance(module, StandsIn):
        return f"model.{row.attribute} is a {full_name(type(module))}, not NeMo's {stock_class.__name__}"
    return f"model.{row.attribute}.forward has been replaced" if "forward" in vars(module) else None


@contextmanager
def unchanged_on_error(model: Any) -> Iterator[None]:
    modules = [getattr(model, row.attribute, None) for row in REPLACEMENTS]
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


def swap_module(model: Any, row: Replacement, options: Options, backward: bool | None) -> str | None:
    """None if the module is now ours, or why it is stock's."""
    if reason := class_reason(model, row) or (head_reason(model) if row.feature == "encoder" else None):
        keep_stock(model, row)
        return reason
    module = getattr(model, row.attribute)
    if not isinstance(module, StandsIn):
        row.our_class().take_over(module)
    module.set_options(options)
    companions = [module.loss_in(model)] if row.feature == "joint" else []
    reason = module.guard.unsupported_reason(module, *companions)
    if reason is None and backward is not None:
        device = next((each.device for each in (*module.parameters(), *module.buffers())), None) or _device_of(model)
        reason = module.guard.mismatch(device, backward) or module.checks.kernel_failure(module, device)
        if reason:
            logging.warning(f"nemo_ext keeps stock's model.{row.attribute}: {reason}.")
    if reason:
        module.go_back()
    return reason


def _device_of(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))
