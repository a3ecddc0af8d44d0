"""NeMo's neural type checks, made cheap and compilable."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from nemo.core.classes import NeuralModule, typecheck
from nemo.core.neural_types import NeuralType


def typecheck_when_eager(forward: Callable[..., Any]) -> Callable[..., Any]:
    """NeMo's `typecheck`, except while compiling: it sets attributes on tensors, which breaks the graph."""
    checked = typecheck()(forward)

    @functools.wraps(forward)
    def wrapper(self: NeuralModule, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(self, *args, **kwargs)
        return checked.__get__(self, type(self))(*args, **kwargs)

    return wrapper


class CachedTypes(NeuralModule):
    """Stock builds its types anew on every call, which is a tenth of our time on a short utterance."""

    def cache_types(self) -> None:
        self._input_types, self._output_types = super().input_types, super().output_types

    @property
    def input_types(self) -> dict[str, NeuralType]:
        return self._input_types

    @property
    def output_types(self) -> dict[str, NeuralType]:
        return self._output_types
