"""The Conformer encoder that skips its padding."""

from abc import ABCMeta
from typing import Any

from nemo.collections.asr.modules.conformer_encoder import ConformerEncoderAdapter

from nemo_ext.asr.encoder import switched
from nemo_ext.ops.activation_budget import Recompute


class _IncludesSwitchedInstances(ABCMeta):
    """Makes `isinstance` true of a switched encoder. As a subclass it would accept adapters that stock refuses."""

    def __instancecheck__(cls, instance: object) -> bool:
        is_switched = cls is PackedConformerEncoder and type(instance) is switched.PackedConformerEncoder
        return is_switched or super().__instancecheck__(instance)


class PackedConformerEncoder(
    switched.PackedConformerEncoder, ConformerEncoderAdapter, metaclass=_IncludesSwitchedInstances
):
    """`ConformerEncoder` without the work on padding, with the same arguments, state dict, outputs and gradients.

    Whatever the packed path does not serve runs stock's code, and the log says why, once.

    Args:
        backend: `auto` is `triton` on CUDA and `numba` on a CPU. Naming either makes it an error if its kernels cannot
            run; `triton` also takes CPU tensors under `TRITON_INTERPRET=1`. `torch` is the plain definition.
        recompute: keep only each layer's input, and run the layer again in the backward pass. `auto` does that for just
            enough layers to stay within `activation_budget`.
        activation_budget: such as `30GiB`; by default, what the device has free.
        zero_padding: leave padded output frames zero, which saves computing stock's values for them. By default they
            are zero only in NeMo's own training steps, which mask them, and for an encoder that belongs to no model.

    Example:
        encoder = PackedConformerEncoder(feat_in=80, n_layers=17, d_model=512, n_heads=8)
        encoded, encoded_length = encoder(audio_signal=features, length=frames)
    """

    def __init__(
        self,
        *args: Any,
        backend: str = "auto",
        recompute: Recompute = False,
        activation_budget: str | int | None = None,
        zero_padding: bool | None = None,
        **kwargs: Any,
    ) -> None:
        # Stock's arguments pass through unnamed, since they differ between releases of NeMo.
        super().__init__(*args, **kwargs)
        memory = {"recompute": recompute, "activation_budget": activation_budget}
        self.set_options({"backend": backend, "zero_padding": zero_padding, **memory})

    @classmethod
    def take_over(cls, module: Any) -> Any:
        if isinstance(module, ConformerEncoderAdapter):
            return super().take_over(module)
        return switched.PackedConformerEncoder.take_over(module)
