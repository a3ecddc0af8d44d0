"""What the front end, the normalizer and SpecAugment share."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from nemo.core.classes import NeuralModule, typecheck
from nemo.core.classes.common import is_typecheck_enabled
from torch import Tensor

from nemo_ext.errors import InputError
from nemo_ext.ops.normalize import options


def light_typecheck(forward: Callable[..., Any]) -> Callable[..., Any]:
    """NeMo's `typecheck`, for a `forward` whose types never change.

    It is skipped while compiling, since setting attributes on tensors breaks the graph. It is also skipped for inputs
    of the kind that passed last time, since it adds a third to the time of a short utterance. Outputs are still typed.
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


class NotScriptable:
    """Refuses `torch.jit.script` plainly. Its own error would point at some line of our source."""

    def __prepare_scriptable__(self) -> NoReturn:
        raise InputError(
            f"torch.jit.script cannot compile {type(self).__name__}, which picks its kernels in Python; "
            "use torch.jit.trace, torch.compile, or the preprocessor's export('front_end.ts')."
        )


class NormalizingModule(NotScriptable, torch.nn.Module):
    """A module with a `normalize` setting, and buffers that stay float32."""

    normalize_kind: int
    fixed_statistics: Tensor | None

    @property
    def normalize(self) -> Any:
        return self.normalize_setting

    @normalize.setter
    def normalize(self, setting: Any) -> None:
        options.warn_if_unknown(setting)
        kind = options.kind_of(setting)
        device = next((buffer.device for buffer in self.buffers()), None)
        # A buffer follows the module to its device, so no step copies it there. The config is what stores it.
        fixed = options.fixed_statistics(setting, device) if kind == options.FIXED else None
        self.register_buffer("fixed_statistics", fixed, persistent=False)
        self.normalize_setting, self.normalize_kind = setting, kind

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follow `.to()` to a device but not to a dtype: a window rounded to bfloat16 moves features by 3.8."""

        def move_only(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move_only, recurse)
