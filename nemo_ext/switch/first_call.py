"""What `NEMO_EXT` does outside a Trainer: a model is swapped when it is first called.

`_nemo_ext_finder` calls the hooks here, only while the variable is set. They run in the middle of NeMo's import, so
this file imports nothing of NeMo's until a model is called.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from importlib import import_module
from itertools import islice
from types import ModuleType
from typing import Any

import torch

from nemo_ext.replacements import REPLACEMENTS, Replacement
from nemo_ext.switch import idle
from nemo_ext.switch.callers import caller_of, stack
from nemo_ext.switch.choices import VARIABLE, choices_from_environment

TTS_STEPS = "nemo_ext.tts.lean.steps"
_FRAMES_TO_THE_MODEL = 10

swap_lock = threading.RLock()  # A server's threads may all make a first call.
# The `Accelerate` callbacks whose Trainer is running. They swap their own model, and no other.
running: "weakref.WeakSet[Any]" = weakref.WeakSet()
# Each module that has been swapped or skipped, with the class that it had then.
decided: "weakref.WeakKeyDictionary[torch.nn.Module, type]" = weakref.WeakKeyDictionary()


def expect_a_run(nemo_core: ModuleType) -> None:
    """Refuse a misspelt name before a model is loaded, and say at exit if the switch found nothing to act on."""
    if choices_from_environment() is not None:
        idle.warn_unless_used(
            VARIABLE, f"{VARIABLE} did nothing: the script ran no Trainer, and called no model that it serves."
        )


def hook_asr_modules(modules: ModuleType) -> None:
    """Hook the modules' calls and not the model's, because NeMo's steps call the model's `forward` directly."""
    for row in REPLACEMENTS:
        stock_class = getattr(modules, row.stock_targets[0].rpartition(".")[2])
        stock_class.__call__ = _SwapsWhenCalled(stock_class, row)


def hook_tts_model(module: ModuleType) -> None:
    """The lean methods replace stock's only during each outermost call, so nothing of ours stays on the model."""
    for kind in (
        each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__
    ):
        for name in {"training_step", "validation_step", "infer_batch", "streaming_step"} & vars(kind).keys():
            setattr(kind, name, _with_lean_steps(vars(kind)[name]))


class _SwapsWhenCalled:
    """A descriptor for `__call__`. It swaps on lookup and returns torch's own, so no frame of ours wraps the call."""

    def __init__(self, stock_class: type, row: Replacement) -> None:
        self._stock_class, self._row = stock_class, row

    def __get__(self, module: Any, kind: type) -> Callable[..., Any]:
        if module is None:
            return super(self._stock_class, kind).__call__  # type: ignore[arg-type]
        is_new = not running and decided.get(module) is not kind and not torch.compiler.is_compiling()
        is_replica = is_new and getattr(module, "_is_replica", False)  # DataParallel makes new ones at every step.
        if is_new and not is_replica and (model := _holder(module, self._row)) is not None:
            with swap_lock:
                if decided.get(module) is not type(module):
                    _swap_at_first_call(model, self._row)
                    decided[module] = type(module)
        return super(self._stock_class, module).__call__  # type: ignore[arg-type]


def _holder(module: Any, row: Replacement) -> Any:
    """The model that holds `module` and is calling it, or None."""
    for owner in map(caller_of, islice(stack(), _FRAMES_TO_THE_MODEL)):
        if isinstance(owner, torch.nn.Module) and owner is not module:
            is_held = module in owner.modules() if row.is_anywhere else owner._modules.get(row.attribute) is module
            if is_held:
                return owner
    return None


def _swap_at_first_call(model: Any, called: Replacement) -> None:
    if (choices := choices_from_environment()) is None or torch.jit.is_tracing():
        return
    from nemo_ext.switch.guard import transform_reason
    from nemo_ext.switch.outcomes import Outcomes
    from nemo_ext.switch.swap import keep_stock, swap_modules
    from nemo_ext.switch.tdt_loss import restore_tdt_loss

    idle.mark_used(VARIABLE)
    restore_tdt_loss(model)
    features = [row.feature for row in REPLACEMENTS]
    trains = torch.is_grad_enabled() or called.feature in ("spec_augment", "joint")
    outcomes = Outcomes.for_stage(choices.checked(VARIABLE), features, "fit" if trains else "predict")
    for row in REPLACEMENTS:
        if choices.disabled_reason(row.feature):
            keep_stock(model, row)
    can_compare = torch.is_grad_enabled() and not transform_reason()
    swap_modules(model, outcomes, choices.options, backward=True if can_compare else None, keeps_hooked=True)
    others = outcomes.undecided(sorted({*choices.required, *choices.options}))
    outcomes.log([*features, *others], otherwise="it needs a Trainer's run")


def _with_lean_steps(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not (running or hasattr(model, "_lean")) and (choices := choices_from_environment()) is not None:
            return import_module(TTS_STEPS).call_without_a_trainer(model, choices, method, *args, **kwargs)
        return method(model, *args, **kwargs)

    return call
