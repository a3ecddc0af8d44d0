"""The Conformer encoder that skips its padding, and its choice between the packed path and stock's."""

from typing import Any, Self

import torch
from nemo.collections.asr.modules.conformer_encoder import ConformerEncoder, ConformerEncoderAdapter
from nemo.core.classes.common import typecheck
from nemo.utils import logging
from torch import Tensor

from nemo_ext.asr.encoder.check import compare, shallow_copy
from nemo_ext.asr.encoder.packed_pass import encode
from nemo_ext.asr.encoder.support import why_unsupported
from nemo_ext.asr.replacing import ReplacesStock
from nemo_ext.checks import check_flag
from nemo_ext.ops.backend import check_backend
from nemo_ext.ops.operator import is_exporting
from nemo_ext.replacements import Options


class PackedConformerEncoder(ReplacesStock, ConformerEncoderAdapter):
    """`ConformerEncoder` without the work on padding, with the same arguments, state dict, outputs and gradients.

    Padded output frames are zero. What the packed path does not serve runs stock's code, and the log says why, once.

    Args:
        backend: `auto` is `triton` on CUDA and `numba` on a CPU. Naming either makes it an error if its kernels cannot
            run; `triton` also takes CPU tensors under `TRITON_INTERPRET=1`. `torch` is the plain definition.
        recompute: keep only each layer's input, and run the layer again in the backward pass.

    Example:
        encoder = PackedConformerEncoder(feat_in=80, n_layers=17, d_model=512, n_heads=8)
        encoded, encoded_length = encoder(audio_signal=features, length=frames)
    """

    def __init__(self, *args: Any, backend: str = "auto", recompute: bool = False, **kwargs: Any) -> None:
        # Stock's arguments pass through unnamed, since they differ between releases of NeMo.
        _check_options(backend, recompute)
        super().__init__(*args, **kwargs)
        self.backend, self.recompute = backend, recompute
        self._reasons_logged: set[str] = set()

    @classmethod
    def running_options(cls, module: ConformerEncoder, configured: Options) -> Options:
        if not isinstance(module, cls):
            return configured
        return configured | {"backend": module.backend, "recompute": module.recompute}

    @classmethod
    def replacing(cls, module: ConformerEncoder, options: Options) -> Self:
        """Shares the children and weights of `module`, and takes only `backend` and `recompute` from `options`."""
        backend, recompute = options.get("backend", "auto"), options.get("recompute", False)
        _check_options(backend, recompute)
        new = shallow_copy(module)
        new.__class__ = cls
        new.backend, new.recompute, new._reasons_logged, new._registry = backend, recompute, set(), {}
        return new

    @classmethod
    def why_no_gain(cls, module: ConformerEncoder, model: Any) -> str | None:
        if "forward" in vars(module):
            return "its forward has been replaced"
        return why_unsupported(module)

    def check_against(self, stock: ConformerEncoder) -> None:
        if why_unsupported(self) is None:  # Otherwise both run stock's code.
            compare(self, stock)

    @typecheck()
    def forward(
        self,
        audio_signal: Tensor,
        length: Tensor | None,
        cache_last_channel: Tensor | None = None,
        cache_last_time: Tensor | None = None,
        cache_last_channel_len: Tensor | None = None,
        bypass_pre_encode: bool = False,
        **unknown: Any,
    ) -> tuple[Tensor, ...]:
        """`[batch, mels, time]` and its lengths to `[batch, width, frames]` and its lengths."""
        reason = _why_call_unsupported(cache_last_channel, bypass_pre_encode, unknown)
        if reason is None and (reason := self._why_unsupported(audio_signal)) is None:
            return _encode_eagerly(self, audio_signal, length, backend=self.backend, recompute=self.recompute)
        self._log_once(reason)
        return super().forward(
            audio_signal=audio_signal,
            length=length,
            cache_last_channel=cache_last_channel,
            cache_last_time=cache_last_time,
            cache_last_channel_len=cache_last_channel_len,
            bypass_pre_encode=bypass_pre_encode,
            **unknown,
        )

    def _prepare_for_export(self, **kwargs: Any) -> None:
        # NeMo exports `forward_for_export`, which is stock's.
        self._log_once(_EXPORT)
        super()._prepare_for_export(**kwargs)

    @torch.compiler.disable
    def _why_unsupported(self, features: Tensor) -> str | None:
        if features.dim() != 3 or features.shape[1] != self._feat_in or not features.numel():
            return f"the input's shape is {tuple(features.shape)}"
        if features.is_cuda and torch.cuda.is_current_stream_capturing():
            return "a CUDA graph cannot depend on the lengths"
        return why_unsupported(self)

    def _log_once(self, reason: str) -> None:
        if not torch.compiler.is_compiling() and reason not in self._reasons_logged:
            self._reasons_logged.add(reason)
            unused = " recompute has no effect there." if self.recompute else ""
            logging.warning(f"nemo_ext: PackedConformerEncoder runs stock's code, because {reason}.{unused}")


_EXPORT = "an exported graph must run without this package"

# The layout depends on the lengths' values, so a compiler would build a graph for every batch.
_encode_eagerly = torch.compiler.disable(encode)


def _why_call_unsupported(cache: Tensor | None, bypass_pre_encode: bool, unknown: Options) -> str | None:
    if is_exporting():
        return _EXPORT
    if cache is not None:
        return "it was given a streaming cache"
    if bypass_pre_encode:
        return "it was given frames that are already subsampled"
    return f"it does not know the argument {', '.join(unknown)}" if unknown else None


def _check_options(backend: str, recompute: bool) -> None:
    check_backend(backend)
    check_flag("recompute", recompute)
