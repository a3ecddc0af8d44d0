"""Taking EasyMagpieTTS's frozen models out of Lightning's hands for one trainer run, and giving them back."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from nemo_ext.offload import OffloadedModule
from nemo_ext.plumbing.attributes import overridden

_VALIDATION_MODELS = {
    "_eval_asr_model": "the ASR model",
    "whisper_model": "Whisper",
    "_eval_speaker_verification_model": "the speaker model",
}
_CODEC_METHODS = ("encode", "decode", "encode_audio", "decode_audio", "quantize", "dequantize")


class _Offloaded(OffloadedModule):
    """Also keeps `LightningModule.device` true, which only `Module.to` would update."""

    def upload(self) -> None:
        if not self.on_device:
            super().upload()
            _update_properties(self.module, device=self.device)

    def evict(self) -> None:
        super().evict()
        _update_properties(self.module, device=torch.device("cpu"))


class AuxiliaryModelOffloader:
    """Holds some of `model`'s frozen models on the host. `release` leaves `model` as stock would have it.

    While they are held they are plain attributes, not submodules. Otherwise Lightning would move and cast them, DDP
    would refuse the mixed devices, and `model.train()` would take them out of eval mode.
    """

    def __init__(self, model: Any, device: torch.device) -> None:
        self.codec: OffloadedModule | None = None
        self.validation_models: list[OffloadedModule] = []
        self._model = model
        self._device = device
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
        self.codec = self._hold(codec, "the codec", leave_alone=[self._model])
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
        held = _Offloaded(module.eval(), self._device, name=name, **options)
        held.evict()
        self._undo.callback(held.evict)
        return held

    def _unregister(self, attribute: str) -> nn.Module:
        module = vars(self._model)[attribute] = self._model._modules.pop(attribute)
        self._undo.callback(setattr, self._model, attribute, module)
        return module

    def _shadow(self, module: nn.Module, name: str, replacement: Callable[..., Any]) -> None:
        self._undo.enter_context(overridden(module, name, replacement))


def _fetching_first(method: Callable[..., Any], codec: Any, before_use: Callable[[], None]) -> Callable[..., Any]:
    def adapt(tensor: Tensor) -> Tensor:
        # The codec stays float32 when `bf16-true` rounds the audio.
        return tensor.to(codec.device, codec.dtype if tensor.is_floating_point() else None)

    def call(*args: Any, **kwargs: Any) -> Any:
        before_use()
        args, kwargs = tree_map_only(Tensor, adapt, (args, kwargs))
        return method(*args, **kwargs)

    return call
