"""NeMo's neural type checks, made cheap and compilable."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from nemo.core.classes import NeuralModule, typecheck
from nemo.core.classes.common import is_typecheck_enabled


def light_typecheck(forward: Callable[..., Any]) -> Callable[..., Any]:
    """NeMo's `typecheck`, for a `forward` whose types never change.

    It is skipped while compiling, since setting attributes on tensors breaks the graph. It is also skipped for inputs
    of the kind that passed last time, since it takes a third as long as a short utterance; the outputs are still typed.
    """
    checked = typecheck()(forward)

    @functools.wraps(forward)
    def wrapper(self: NeuralModule, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not is_typecheck_enabled():
            return forward(self, *args, **kwargs)
        kinds = [
            (name, getattr(value, "ndim", None), getattr(value, "neural_type", None)) for name, value in kwargs.items()
        ]
        passed, output_types = vars(self).get("_last_typecheck", (None, ()))
        if args or kinds != passed:
            result = checked.__get__(self, type(self))(*args, **kwargs)
            vars(self)["_last_typecheck"] = kinds, list(self.output_types.values())
            return result
        result = forward(self, **kwargs)
        for output, neural_type in zip(result if isinstance(result, tuple) else (result,), output_types, strict=True):
            output.neural_type = neural_type
        return result

    return wrapper
