"""The choice between the packed path and stock's, in a class that is otherwise stock's `ConformerEncoder`."""

from typing import Any

import torch
from nemo.collections.asr.modules import ConformerEncoder
from nemo.core.classes.common import typecheck
from torch import Tensor

from nemo_ext.asr.encoder import packed_pass
from nemo_ext.asr.encoder.stock_dropouts import drawing_as_stock
from nemo_ext.checks import check_flag
from nemo_ext.ops.activation_budget import ActivationBudget, Recompute
from nemo_ext.ops.custom_op import is_exporting
from nemo_ext.replacements import BY_FEATURE, Options
from nemo_ext.switch.checks import encoder as encoder_checks
from nemo_ext.switch.guard import EXPORT, Swappable, unknown_argument_reason
from nemo_ext.switch.padding import may_zero_padding
from nemo_ext.switch.timing.calls import record


class PackedConformerEncoder(Swappable, ConformerEncoder):
    """What the switch swaps in. It takes no adapters; as for stock's class, NeMo changes the class to add one."""

    _meta_base_class = ConformerEncoder
    checks = encoder_checks
    OWN_ATTRIBUTES = ("backend", "recompute", "activation_budget", "zero_padding")
    IS_ALWAYS_COMPARED = True
    recompute: Recompute = False
    activation_budget: str | int | None = None
    zero_padding: bool | None = None

    @classmethod
    def check_options(cls, options: Options) -> None:
        super().check_options(options)
        if options.get("zero_padding") is not None:
            check_flag("zero_padding", options["zero_padding"])
        ActivationBudget.from_options(options.get("recompute", False), options.get("activation_budget"))

    def set_options(self, options: Options) -> None:
        """These two are valid only as a pair, so one that is given is checked with the other's current value."""
        super().set_options({"recompute": self.recompute, "activation_budget": self.activation_budget} | options)

    def make_own(self) -> None:
        super().make_own()
        self.__class__ = BY_FEATURE["encoder"].our_class()
        self.guard.trust(self)

    @typecheck()
    def forward(
        self,
        audio_signal: Tensor,
        length: Tensor | None,
        cache_last_channel: Tensor | None = None,
        cache_last_time: Tensor | None = None,
        cache_last_channel_len: Tensor | None = None,
        bypass_pre_encode: bool = False,
        **newer: Any,
    ) -> tuple[Tensor, ...]:
        """`[batch, mels, time]` and its lengths to `[batch, width, frames]` and its lengths."""
        if cache_last_channel is not None:
            self.report("it was given a streaming cache")
        elif is_exporting():
            self.report(EXPORT)
        elif not self.compiles_as_stock():
            packed = self._encode(audio_signal, length, bypass_pre_encode, newer)
            if packed is not None:
                return packed
        return self.stock_forward(
            audio_signal=audio_signal,
            length=length,
            cache_last_channel=cache_last_channel,
            cache_last_time=cache_last_time,
            cache_last_channel_len=cache_last_channel_len,
            bypass_pre_encode=bypass_pre_encode,
            **newer,
        )

    @staticmethod
    def packed_pass(encoder: ConformerEncoder, features: Tensor, length: Tensor | None, **options: Any) -> Any:
        return packed_pass.encode(encoder, features, length, **options)

    def kernel_failure(self) -> str | None:
        return packed_pass.unavailable_reason(self, self.backend) if self.backend == "auto" else None

    # The layout depends on the lengths' values, so a compiler would build a graph for every batch.
    @torch.compiler.disable
    def _encode(self, features: Tensor, length: Tensor | None, is_subsampled: bool, newer: Options) -> Any:
        """None if stock's code must run."""
        is_local = self.self_attention_model == "rel_pos_local_attn"  # Ours is faster even for one recording.
        has_no_gain = len(features) == 1 and not (torch.is_grad_enabled() or is_local)
        if self.report(self._input_reason(features, is_subsampled, newer)):
            return None
        if self.fallback_reason(features, has_no_gain=has_no_gain):
            return None
        if self.report(self.checks.adapter_strategy_reason(self)):
            return None
        options = {name: getattr(self, name) for name in self.OWN_ATTRIBUTES}
        options["zero_padding"] = may_zero_padding(self)
        options["may_drop_out"] = self.training or any(part.training for part in self.guard.watch.parts.values())
        inputs = {"audio_signal": features, "length": length, "bypass_pre_encode": is_subsampled}
        record(self, inputs, zero_padding=options["zero_padding"])
        with drawing_as_stock(self, features, is_subsampled):
            return self.packed_pass(self, features, length, bypass_pre_encode=is_subsampled, **options)

    def _input_reason(self, features: Tensor, is_subsampled: bool, newer: Options) -> str | None:
        if reason := unknown_argument_reason(ConformerEncoder.forward, newer):
            return reason
        axis, width = (2, self.d_model) if is_subsampled else (1, self._feat_in)
        if features.dim() != 3 or features.shape[axis] != width or not features.numel():
            return f"the input's shape is {tuple(features.shape)}"
        if features.is_cuda and torch.cuda.is_current_stream_capturing():
            return "a CUDA graph cannot depend on the lengths"
        weight = next(self.parameters(), features)  # DataParallel's copies have none.
        is_cast = torch.amp.is_autocast_available(weight.device.type) and torch.is_autocast_enabled(weight.device.type)
        if self.is_switched and (features.device != weight.device or not (is_cast or features.dtype == weight.dtype)):
            return "its input and its weights differ in dtype or device"
        return None

    def _prepare_for_export(self, **kwargs: Any) -> None:
        self.report(EXPORT)  # NeMo exports `forward_for_export`, which is stock's.
        super()._prepare_for_export(**kwargs)
