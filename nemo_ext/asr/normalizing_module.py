"""What the featurizer and the normalizer share: a `normalize` setting, and buffers that stay float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nemo_ext.asr.not_scriptable import NotScriptable
from nemo_ext.ops.normalize import options


class NormalizingModule(NotScriptable, torch.nn.Module):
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
