"""Putting the lean methods in place of stock's: on an instance for a while, or under our subclass."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from nemo_ext.errors import InputError
from nemo_ext.plumbing.attributes import overridden
from nemo_ext.tts.lean.generation import LeanGeneration
from nemo_ext.tts.lean.known_source import BYPASSED, is_known
from nemo_ext.tts.lean.training import LeanTraining
from nemo_ext.tts.options import wants_lean_steps
from nemo_ext.tts.stock import EasyMagpieTTSModel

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
METHODS = (
    *_RESHAPED,
    *_WRAPPING,
    "compute_phoneme_loss",
    "prepare_context_tensors",
    "embed_text_tokens",
    "streaming_step",
    "_prepare_streaming_input",
    "_predict_audio_codes",
)


class LeanMethods(LeanTraining, LeanGeneration):
    """All of `METHODS`, for one model."""


class LeanEasyMagpieTTSModel(EasyMagpieTTSModel):
    """Stock, but for `METHODS` once `_lean` is set. A subclass reaches the lean ones through `super()`."""

    _lean: LeanMethods | None = None


def _lean_or_stock(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(EasyMagpieTTSModel, name))
    def method(self: LeanEasyMagpieTTSModel, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._lean or super(LeanEasyMagpieTTSModel, self), name)(*args, **kwargs)

    return method


if is_known(METHODS):
    for _name in METHODS:
        setattr(LeanEasyMagpieTTSModel, _name, _lean_or_stock(_name))


def why_not_lean(model: object) -> str | None:
    """Why `model` must keep stock's methods, or None."""
    kind = type(model)
    if not isinstance(model, EasyMagpieTTSModel):
        return f"{kind.__name__} is not an EasyMagpieTTSModel"
    if not wants_lean_steps(model.cfg):
        return "model.lean_steps is false"
    if not is_known(METHODS):
        return "this NeMo's EasyMagpieTTS is not the one of 3.0.0, whose methods the lean steps stand in for"
    if isinstance(model, LeanEasyMagpieTTSModel):
        theirs = [base for base in kind.__mro__[: kind.__mro__.index(EasyMagpieTTSModel)] if not _is_ours(base)]
        # The lean methods would skip a class that is mixed in beneath them.
        is_beneath = not all(issubclass(base, LeanEasyMagpieTTSModel) for base in theirs)
        names = (*(METHODS if is_beneath else _RESHAPED), *BYPASSED)
        changed = [name for name in names if any(name in vars(base) for base in theirs)]
    elif kind is not EasyMagpieTTSModel:
        return f"{kind.__name__} is a subclass, whose steps may differ from EasyMagpieTTSModel's"
    else:
        own = () if "_lean" in vars(model) else vars(model)
        changed = [name for name in (*METHODS, *BYPASSED) if name in own and name not in _WRAPPING]
    return f"this {kind.__name__} has its own {', '.join(changed)}" if changed else None


@contextmanager
def lean_steps(model: EasyMagpieTTSModel) -> Iterator[None]:
    """Give `model` the lean training step and generation for a while. Its class and what it saves do not change.

    Enter it before anything else wraps the model's methods, and leave it after.

    Example:
        with lean_steps(model):
            trainer.fit(model)
    """
    if reason := why_not_lean(model):
        raise InputError(f"the lean steps do not fit: {reason}.")
    with ExitStack() as undo:
        if not hasattr(model, "_lean"):  # Our subclass has them for good.
            lean = LeanMethods(model, {name: vars(model)[name] for name in _WRAPPING if name in vars(model)})
            undo.enter_context(overridden(model, "_lean", lean))
            for name in METHODS:
                undo.enter_context(overridden(model, name, getattr(lean, name)))
        yield


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("nemo_ext.tts.")
