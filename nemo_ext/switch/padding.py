"""Whether anything reads an encoder's padded frames, which stock leaves meaningless and the packed encoder zero.

NeMo's own steps and heads never do. Other code is judged by who it is and, where there is one, by its gradient.
"""

import gc
import sys
from types import FrameType
from typing import Any

import torch
from nemo.collections.asr.models import EncDecCTCModel, EncDecMultiTaskModel, EncDecRNNTModel
from nemo.collections.asr.modules import ConvASRDecoder
from torch import Tensor, nn
from torchmetrics import Metric

from nemo_ext.switch.watch import HOOKS, Watch, full_name, has_hooks, is_foreign

# Parts that never see the encoder's frames, or only through decoding.
_ELSEWHERE = {"preprocessor", "spec_augmentation", "encoder", "timestamps_asr_model"}
# Parts that take one frame at a time, or are given a mask.
_HEADS = {
    *("decoder", "joint", "ctc_decoder", "prompt_kernel", "loss", "ctc_loss"),
    *("encoder_decoder_proj", "transf_encoder", "transf_decoder", "log_softmax"),
}
_PASSES_ON = ("torch.", "wrapt", "nemo.core.classes.common", "nemo_ext.switch.", "nemo_ext.asr.")
_READS = "may read padded frames"


def head_reason(model: Any) -> str | None:
    """What in the model's own `forward` and heads may read padded frames."""
    name = type(model).__name__
    if not isinstance(model, EncDecCTCModel | EncDecRNNTModel | EncDecMultiTaskModel):
        return f"the head of {name} {_READS}"
    if is_foreign(type(model).forward):
        return f"{name} has a forward of its own, which {_READS}"
    ctc_head = model.decoder if isinstance(model, EncDecCTCModel) else getattr(model, "ctc_decoder", None)
    if ctc_head is not None and (type(ctc_head) is not ConvASRDecoder or any(map(_mixes_frames, ctc_head.modules()))):
        return f"its {full_name(type(ctc_head))} {_READS}"
    for attribute, part in model.named_children():
        if attribute not in _ELSEWHERE | _HEADS and next(part.parameters(), None) is not None:
            return f"model.{attribute} {_READS}"
    return None


class PaddingReaders:
    """Follows who receives one switched encoder's output."""

    def __init__(self) -> None:
        self._heads: tuple[dict[str, nn.Module], Watch] | None = None
        self._script_reads: bool | None = None  # None until a backward pass has shown it.
        self._evidence: list[Tensor] = []
        self._trains: dict[Any, bool] = {}
        self._last_reason: str | None = None
        self._is_watching = False

    def reason(self, encoder: nn.Module, features: Tensor, length: Tensor | None) -> str | None:
        """Why this call's padded frames must be stock's."""
        if torch._C._current_graph_task_id() >= 0:  # A checkpoint repeats the call, and needs the same path.
            return self._last_reason
        reason = self._receiver_reason(encoder)
        if reason and (length is None or bool((length >= features.shape[2]).all())):
            reason = None  # There is no padding.
        self._last_reason = reason
        return reason

    def observe(self, encoded: Tensor, length: Tensor) -> None:
        """Note, with no wait for the device, whether the script's loss gives the padded frames a gradient."""
        is_watching, self._is_watching = self._is_watching, False
        if is_watching and encoded.requires_grad:
            is_padding = torch.arange(encoded.shape[2], device=encoded.device) >= length[:, None]

            def note(gradient: Tensor | None) -> None:
                if gradient is not None:
                    is_read = (gradient.abs() > 0).any(dim=1)
                    is_telling = is_padding.any() & (is_read & ~is_padding).any()
                    self._evidence.append(torch.stack([is_telling, (is_read & is_padding).any()]))

            encoded.register_hook(note)

    def _receiver_reason(self, encoder: nn.Module) -> str | None:
        model, frame = _model_and_receiver()
        if has_hooks(encoder, HOOKS[1:]) or (model is not None and has_hooks(model, HOOKS[1:])):
            return f"a hook on it or on the model {_READS}"
        if model is not None and (reason := head_reason(model) or self._changed_head(model)):
            return reason
        if model is not None and frame.f_globals.get("__name__", "").startswith(("nemo.collections.asr.", "nemo_ext.")):
            return None
        if isinstance(owner := caller_of(frame), nn.Module):
            return f"{type(owner).__name__}.{frame.f_code.co_name} {_READS}"
        return self._script_reason(encoder, model, frame)

    def _changed_head(self, model: nn.Module) -> str | None:
        heads = {f"model.{name}": part for name, part in model.named_children() if name in _HEADS}
        if "model.joint" in heads:
            del heads["model.decoder"]  # A transducer's sees only the transcripts.
        if self._heads is None or self._heads[0] != heads or self._heads[1].has_changed():
            metrics = {
                name for part in heads.values() for name, each in part.named_children() if isinstance(each, Metric)
            }
            self._heads = heads, Watch(heads, live=metrics)
        return (change := self._heads[1].customisation) and f"{change.partition(',')[0]}, which {_READS}"

    def _script_reason(self, encoder: nn.Module, model: nn.Module | None, frame: FrameType) -> str | None:
        while self._evidence:
            is_telling, is_read = self._evidence.pop().tolist()
            if is_read or (is_telling and self._script_reads is None):
                self._script_reads = is_read
        if self._script_reads:
            return "the script's loss reads padded frames"
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in encoder.parameters()):
            self._is_watching = True
            is_unknown = self._script_reads is None
            return "no backward pass has shown yet that the script ignores padded frames" if is_unknown else None
        # With no gradient to tell, it may be a teacher, or feed a head of the script's own.
        if frame.f_code not in self._trains:
            self._trains[frame.f_code] = _has_an_optimizer()
        return f"the script {_READS}" if model is None or self._trains[frame.f_code] else None


def caller_of(frame: FrameType) -> object:
    """The object whose method runs in `frame`, or None."""
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None


def _model_and_receiver() -> tuple[Any, FrameType]:
    """The model whose stock `forward` is calling, if any, and the first frame that does not just pass results on."""
    model, frame = None, sys._getframe(1)
    while frame.f_back is not None:
        home = frame.f_globals.get("__name__", "")
        if home.startswith("nemo.collections.asr.models.") and frame.f_code.co_name == "forward":
            model = model or caller_of(frame)
        elif not home.startswith(_PASSES_ON):
            break
        frame = frame.f_back
    return model, frame


def _mixes_frames(module: nn.Module) -> bool:
    is_wide = isinstance(module, nn.Conv1d) and module.kernel_size != (1,)
    return is_wide or isinstance(module, nn.RNNBase | nn.BatchNorm1d | nn.SyncBatchNorm | nn.GroupNorm)


def _has_an_optimizer() -> bool:
    kinds = [torch.optim.Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return any(type(each) in kinds for each in gc.get_referrers(*kinds))
