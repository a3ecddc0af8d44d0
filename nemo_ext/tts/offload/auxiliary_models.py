"""Offloading EasyMagpieTTS's frozen models for one trainer run, unregistered so that Lightning does not move them."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from nemo.collections.common.parts.optional_cuda_graphs import WithOptionalCudaGraphs
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from nemo_ext.attributes import overridden
from nemo_ext.tts.offload import OffloadedModule

CODEC = "the codec"
_VALIDATION_MODELS = {
    "_eval_asr_model": "the ASR model",
    "whisper_model": "Whisper",
    "_eval_speaker_verification_model": "the speaker model",
}
_CODEC_METHODS = ("encode", "decode", "encode_audio", "decode_audio", "quantize", "dequantize")


class _Offloaded(OffloadedModule):
    """Also updates `LightningModule.device`, which otherwise only `Module.to` does, and keeps CUDA graphs off."""

    _had_graphs = False

    def upload(self) -> None:
        if not self.on_device:
            super().upload()
            _update_properties(self.module, device=self.device)

    def evict(self) -> None:
        # A transducer decodes through a CUDA graph, which would go on reading the addresses that are freed here.
        # Capturing one anew at each upload would take new streams, and each keeps a cuBLAS workspace for good.
        if isinstance(self.module, WithOptionalCudaGraphs):
            self._had_graphs |= self.module.disable_cuda_graphs()
        super().evict()
        _update_properties(self.module, device=torch.device("cpu"))

    def release(self) -> None:
        self.evict()
        if self._had_graphs and isinstance(self.module, WithOptionalCudaGraphs):
            self.module.maybe_enable_cuda_graphs()
        self._had_graphs = False


class AuxiliaryModelOffloader:
    """Holds some of `model`'s frozen models on the host. `release` leaves `model` as stock would have it.

    While they are held they are plain attributes, not submodules. Otherwise Lightning would move and cast them, DDP
    would refuse the mixed devices, and `model.train()` would take them out of eval mode.
    """

    def __init__(self, model: Any, device: torch.device, suffix: str = "") -> None:
        self.codec: OffloadedModule | None = None
        self.validation_models: list[OffloadedModule] = []
        self._model = model
        self._device = device
        self._suffix = suffix  # Tells two models' parts apart in messages.
        self._undo = ExitStack()

    @staticmethod
    def holds(model: Any) -> bool:
        """Whether `model` has an offloader already."""
        return any(isinstance(vars(model).get(name), nn.Module) for name in ("_codec_model", *_VALIDATION_MODELS))

    @property
    def held(self) -> list[OffloadedModule]:
        return [*([self.codec] if self.codec else []), *self.validation_models]

    def take_codec(self, before_use: Callable[[], None]) -> None:
        """Hold the codec, and call `before_use` whenever anything is about to run it."""
        codec = self._unregister("_codec_model")
        # A converter shares the codec's quantizer and runs it on cached codes, so that part stays with the model.
        self.codec = self._hold(codec, CODEC, leave_alone=[self._model])
        for name in _CODEC_METHODS:
            self._shadow(codec, name, _fetching_first(getattr(codec, name), codec, before_use))

    def take_validation_models(self, before_use: Callable[[OffloadedModule], None]) -> None:
        """Hold the validation models, and call `before_use` whenever a part of one is about to run."""
        for attribute, name in _VALIDATION_MODELS.items():
            if self._model._modules.get(attribute) is not None:
                self.validation_models.append(self._hold(self._unregister(attribute), name))
        if (calculator := getattr(self._model, "_utmos_calculator", None)) is not None:
            utmos = calculator.model
            self.validation_models.append(self._hold(utmos, "UTMOSv2"))
            # Unless told otherwise, it moves itself to cuda:0 on every rank.
            self._shadow(utmos, "predict", functools.partial(utmos.predict, device=self._device))
        for held in self.validation_models:
            # On the children, because NeMo calls the model's own `forward` directly, which skips hooks.
            for child in held.module.children():
                hook = child.register_forward_pre_hook(lambda *_, held=held: before_use(held))
                self._undo.callback(hook.remove)

    def release(self) -> None:
        self._undo.close()

    def _hold(self, module: nn.Module, name: str, **options: Any) -> OffloadedModule:
        held = _Offloaded(module.eval(), self._device, name=name + self._suffix, **options)
        held.evict()
        self._undo.callback(held.release)
        return held

    def _unregister(self, attribute: str) -> nn.Module:
        module = vars(self._model)[attribute] = self._model._modules.pop(attribute)
        self._undo.callback(setattr, self._model, attribute, module)
        return module

    def _shadow(self, module: nn.Module, name: str, replacement: Callable[..., Any]) -> None:
        self._undo.enter_context(overridden(module, name, replacement))


def frozen_models(model: nn.Module) -> dict[str, nn.Module]:
    """The models that an offloader would hold, by the names that it gives them."""
    found = {name: getattr(model, key, None) for key, name in {"_codec_model": CODEC, **_VALIDATION_MODELS}.items()}
    found["UTMOSv2"] = getattr(getattr(model, "_utmos_calculator", None), "model", None)
    return {name: part for name, part in found.items() if part is not None}


def clone_inference_buffers(model: nn.Module) -> None:
    """Replace the buffers that validation models grew in inference mode, since DDP cannot broadcast into those."""
    registered = filter(None, map(model._modules.get, _VALIDATION_MODELS))
    parts = (part for module in registered for part in module.modules())
    with torch.inference_mode(False):
        for part in parts:
            for name, buffer in part._buffers.items():
                if buffer is not None and buffer.is_inference():
                    part._buffers[name] = buffer.clone()


def _fetching_first(method: Callable[..., Any], codec: Any, before_use: Callable[[], None]) -> Callable[..., Any]:
    def adapt(tensor: Tensor) -> Tensor:
        # The codec stays float32 when `bf16-true` rounds the audio.
        return tensor.to(codec.device, codec.dtype if tensor.is_floating_point() else None)

    def call(*args: Any, **kwargs: Any) -> Any:
        before_use()
        args, kwargs = tree_map_only(Tensor, adapt, (args, kwargs))
        return method(*args, **kwargs)

    return call
