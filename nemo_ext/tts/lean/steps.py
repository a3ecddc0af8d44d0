"""Putting the lean methods in place of stock's: on an instance for a while, or under our subclass."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from omegaconf import open_dict

from nemo_ext.attributes import overridden
from nemo_ext.errors import InputError
from nemo_ext.switch import idle
from nemo_ext.switch.checks import tts as checks
from nemo_ext.switch.choices import VARIABLE, Choices
from nemo_ext.switch.first_call import decided
from nemo_ext.switch.guard import Guard, newer_arguments, shallow_copy, transform_reason
from nemo_ext.switch.outcomes import Outcomes
from nemo_ext.switch.unused import refuse_an_ignored_model_class
from nemo_ext.switch.watch import has_hooks, is_foreign
from nemo_ext.tts.lean.generation import GENERATION_METHODS, LeanGeneration
from nemo_ext.tts.lean.recompute import budget_of
from nemo_ext.tts.lean.training import LeanTraining
from nemo_ext.tts.options import wants_lean_steps
from nemo_ext.tts.stock import EasyMagpieTTSInferenceModel, EasyMagpieTTSModel, magpietts_modules

# Within a training step these see tensors of other shapes than stock's.
_RESHAPED = (
    "prepare_text_channel_embeddings",
    "prepare_phoneme_channel_embeddings",
    "prepare_audio_channel_embeddings",
    "slice_sequence_embeddings",
    "compute_loss",
)
# These call stock's.
_WRAPPING = ("training_step", "validation_step", "infer_batch")
METHODS = (*_RESHAPED, "training_step", "validation_step", "compute_phoneme_loss", *GENERATION_METHODS)
# Those that the lean ones no longer call, or whose results they reshape.
_BYPASSED = (
    "forward",
    "process_batch",
    "join_embeddings_temporally",
    "stack_codes",
    "_process_predictions",
    "_sample_audio_codes",
)
_HELPERS = {
    *("compute_logits", "sample_autoregressive", "clear_forbidden_logits", "get_forbidden_tokens"),
    *("add_special_tokens", "add_eos_token", "pad_audio_codes"),
}


class _UnknownArgumentError(Exception):
    pass


class LeanMethods(LeanTraining, LeanGeneration):
    """All of `METHODS`, for one model. Each outermost call chooses these or stock's; `bool(self)` is true for these."""

    _is_on = True
    _is_within_a_call = False

    def __bool__(self) -> bool:
        return self._is_on

    def call(self, name: str, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_within_a_call:
            return self._lean_call(name, args, kwargs) if self else stock(*args, **kwargs)
        guard = _guard_of(self.model)
        reason = transform_reason() or why_not_lean(self.model) or _mismatch(self.model, name == "training_step")
        with overridden(self, "_is_within_a_call", True):
            self._is_on = reason is None
            if self._is_on:
                try:
                    return self._lean_call(name, args, kwargs)
                except _UnknownArgumentError as error:
                    self._is_on, reason = False, str(error)
                    guard.refusal = reason
            guard.log_once(f"EasyMagpieTTS runs stock's steps, because {reason}.")
            return stock(*args, **kwargs)

    def _lean_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A later NeMo may pass arguments that we do not know, at their defaults."""
        known = _keywords(name)
        newer = {key: value for key, value in kwargs.items() if known is not None and key not in known}
        if unknown := newer_arguments(getattr(EasyMagpieTTSModel, name), newer):
            raise _UnknownArgumentError(f"this NeMo passes {', '.join(unknown)} to {name}")
        return getattr(self, name)(*args, **{key: value for key, value in kwargs.items() if key not in newer})


class LeanEasyMagpieTTSModel(EasyMagpieTTSModel):
    """Stock's model, with `METHODS` replaced once `_lean` is set. A subclass reaches them through `super()`."""

    _lean: LeanMethods | None = None


def _lean_or_stock(name: str) -> Callable[..., Any]:
    def method(self: LeanEasyMagpieTTSModel, *args: Any, **kwargs: Any) -> Any:
        stock = getattr(super(LeanEasyMagpieTTSModel, self), name)
        return stock(*args, **kwargs) if self._lean is None else self._lean.call(name, stock, *args, **kwargs)

    return functools.wraps(getattr(EasyMagpieTTSModel, name))(method)


for _name in METHODS:
    if hasattr(EasyMagpieTTSModel, _name):
        setattr(LeanEasyMagpieTTSModel, _name, _lean_or_stock(_name))


def why_not_lean(model: Any) -> str | None:
    """Why `model`, as it is now, must keep stock's methods. The comparison with stock comes later."""
    kind = type(model)
    if not isinstance(model, EasyMagpieTTSInferenceModel):
        return f"{kind.__name__} is not an EasyMagpieTTSModel"
    if not wants_lean_steps(model.cfg):
        return "model.lean_steps is false"
    if missing := [name for name in METHODS if not hasattr(EasyMagpieTTSModel, name)]:
        return f"this NeMo's EasyMagpieTTSModel has no {', '.join(missing)}"
    if kind not in (EasyMagpieTTSModel, EasyMagpieTTSInferenceModel) and not isinstance(model, LeanEasyMagpieTTSModel):
        return f"{kind.__name__} is a subclass, whose steps may differ from EasyMagpieTTSModel's"
    if changed := [*_changed_methods(model), *_changed_helpers(model)]:
        return f"this {kind.__name__} has its own {', '.join(changed)}"
    if has_hooks(model.decoder):
        return "its decoder has a hook, which would see other masks than stock's"
    return _guard_of(model).unsupported_reason(model, _twins, *checks.parts_of(model))


def why_not_lean_once_compared(model: Any) -> str | None:
    return why_not_lean(model) or _mismatch(model, torch.is_grad_enabled() and isinstance(model, EasyMagpieTTSModel))


def skip_comparison(model: Any) -> None:
    """Skip the check against stock, for benchmarks that count a step's operations, perhaps on meta tensors."""
    _guard_of(model).trust(model, _twins, *checks.parts_of(model))


@contextmanager
def lean_steps(model: EasyMagpieTTSModel, compares: bool = True) -> Iterator[None]:
    """Give `model` the lean training step and generation for a while. Its class and what it saves do not change.

    Enter it before anything else wraps the model's methods, and leave it after. Without `compares`, the comparison
    with stock's methods is left to the first call.

    Example:
        with lean_steps(model):
            trainer.fit(model)
    """
    if reason := why_not_lean_once_compared(model) if compares else why_not_lean(model):
        raise InputError(f"the lean steps do not fit: {reason}.")
    budget_of(model.cfg)  # A bad value is refused now, and not at the first step.
    with ExitStack() as undo:
        if not hasattr(model, "_lean"):  # Our subclass has them permanently.
            _install_lean_methods(model, {name: vars(model)[name] for name in _WRAPPING if name in vars(model)}, undo)
        yield


def call_without_a_trainer(model: Any, choices: Choices, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stock's `method`, with the lean ones under it. The first call logs the switch's table."""
    if method.__name__ == "training_step":
        refuse_an_ignored_model_class(model)
    if decided.get(model) is not type(model):
        idle.mark_used(VARIABLE)
        outcomes = Outcomes.for_stage(choices.checked(VARIABLE), ["tts_step"], "fit")
        if outcomes.undecided(["tts_step"]):
            reason = why_not_lean_once_compared(model)
            outcomes.skip("tts_step", reason) if reason else outcomes.turn_on("tts_step")
        outcomes.log(["tts_step"])
        decided[model] = type(model)
    stock = functools.partial(method, model)
    if choices.disabled_reason("tts_step") or type(model) not in (EasyMagpieTTSModel, EasyMagpieTTSInferenceModel):
        return stock(*args, **kwargs)
    with ExitStack() as undo:
        return _install_lean_methods(model, {method.__name__: stock}, undo).call(
            method.__name__, stock, *args, **kwargs
        )


def _install_lean_methods(model: Any, wrappers: Mapping[str, Callable[..., Any]], undo: ExitStack) -> LeanMethods:
    lean = LeanMethods(model, wrappers)
    undo.enter_context(overridden(model, "_lean", lean))
    for name in METHODS:
        if hasattr(model, name) and (name in wrappers or name not in vars(model)):
            stock = wrappers.get(name) or functools.partial(_stock_method, model, name)
            undo.enter_context(overridden(model, name, functools.partial(lean.call, name, stock)))
    return lean


def _stock_method(model: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(model), name)(model, *args, **kwargs)


def _changed_methods(model: Any) -> list[str]:
    """The user's overrides that conflict: those that the lean methods would bypass, or call with other shapes."""
    changed = []
    for owner in (model, *type(model).__mro__):
        wraps_lean_methods = owner is model or (
            issubclass(owner, LeanEasyMagpieTTSModel) and owner is not LeanEasyMagpieTTSModel
        )
        names = (*(_RESHAPED if wraps_lean_methods else METHODS), *_BYPASSED)
        if owner is model and not isinstance(model, LeanEasyMagpieTTSModel):
            names = tuple(name for name in (*METHODS, *_BYPASSED) if name not in ("validation_step", "infer_batch"))
        if owner is not LeanEasyMagpieTTSModel:
            changed += [name for name in names if name in vars(owner) and is_foreign(vars(owner)[name])]
        if owner is EasyMagpieTTSInferenceModel:
            return changed
    return changed


def _changed_helpers(model: Any) -> list[str]:
    """Stock's helper for the local transformer, and the functions beside it, which the lean methods do not call."""
    helper, modules = getattr(model, "_lt_helper", None), magpietts_modules
    owners = [modules.SpecialAudioToken, modules, *([] if helper is None else [helper, *type(helper).__mro__[:-1]])]
    owners += [sys.modules[kind.__module__] for kind in (EasyMagpieTTSModel, EasyMagpieTTSInferenceModel)]
    return [name for owner in owners for name in _HELPERS & vars(owner).keys() if is_foreign(vars(owner)[name])]


def _guard_of(model: Any) -> Guard:
    if vars(model).get("_guard") is None:
        vars(model)["_guard"] = Guard(checks, type(model))
    return vars(model)["_guard"]


def _mismatch(model: Any, backward: bool) -> str | None:
    return _guard_of(model).mismatch(model.final_proj.weight.device, backward)


def _twins(model: Any) -> tuple[Any, Any]:
    """Two models of stock's class with the weights of `model`. The second has the lean methods."""
    twins, config = (shallow_copy(model), shallow_copy(model)), copy.deepcopy(model.cfg)
    with open_dict(config):
        config.recompute, config.activation_budget = False, None
    for twin in twins:
        twin.__class__ = EasyMagpieTTSModel if isinstance(model, EasyMagpieTTSModel) else EasyMagpieTTSInferenceModel
        for name in (*METHODS, "forward"):
            vars(twin).pop(name, None)
        twin._modules.pop("_codec_converter", None)
        vars(twin).update(_cfg=config, _lean=None, _codec_converter=None, log=_ignore, log_dict=_ignore)
    held = ExitStack()
    vars(twins[1])["_held"] = held  # Closing it, as collecting it would, puts stock's methods back.
    _install_lean_methods(twins[1], {}, held)._is_within_a_call = True
    return twins


def _ignore(*_: Any, **__: Any) -> None:
    pass


@functools.cache
def _keywords(name: str) -> set[str] | None:
    """The keywords that the lean method takes, or None if it passes any on to stock's."""
    parameters = inspect.signature(
        next(vars(base)[name] for base in LeanMethods.__mro__[::-1] if name in vars(base))
    ).parameters
    return None if any(each.kind is each.VAR_KEYWORD for each in parameters.values()) else set(parameters)
