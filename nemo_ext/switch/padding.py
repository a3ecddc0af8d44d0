"""Whether anything reads an encoder's padded frames, which stock leaves meaningless and the packed encoder zero.

NeMo's own steps and heads never do. Other code is judged by who it is and, where there is one, by its gradient.
"""

import sys
from collections.abc import Hashable
from types import FrameType
from typing import Any

import torch
from nemo.collections.asr.models import EncDecCTCModel, EncDecMultiTaskModel, EncDecRNNTModel, SortformerEncLabelModel
from torch import Tensor, nn
from torchmetrics import Metric

from nemo_ext.switch.watch import HOOKS, PEFT_STATE, Watch, full_name, has_hooks, is_foreign

_MASKING_MODELS = (EncDecCTCModel, EncDecRNNTModel, EncDecMultiTaskModel, SortformerEncLabelModel)
# Parts that never see the encoder's frames, or only through decoding.
_ELSEWHERE = {"preprocessor", "spec_augmentation", "encoder", "timestamps_asr_model"}
# Parts that take one frame at a time, or are given a mask.
_HEADS = {
    *("decoder", "joint", "ctc_decoder", "prompt_kernel", "loss", "ctc_loss"),
    *("encoder_decoder_proj", "transf_encoder", "transf_decoder", "log_softmax"),
    *("sortformer_modules", "transformer_encoder"),
}
_PASSES_ON = ("torch.", "wrapt", "nemo.core.classes.common", "nemo_ext.switch.", "nemo_ext.asr.")
_FRAME_BY_FRAME = (
    *(nn.Linear, nn.LayerNorm, nn.Dropout, nn.Embedding, nn.Identity, nn.BCELoss),
    *(nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterDict),
)
_NOT_STOCKS = (
    "the encoder's padded frames no longer hold stock's values. If the script reads them where no gradient shows it, "
    "as a probe on the detached output would, use stock's encoder, as NEMO_EXT=-encoder does."
)
_READS = "may read padded frames"


def mixing_head_reason(model: Any) -> str | None:
    """A CTC head that certainly reads padded frames."""
    head = model.decoder if isinstance(model, EncDecCTCModel) else getattr(model, "ctc_decoder", None)
    is_mixing = isinstance(head, nn.Module) and any(map(_mixes_frames, head.modules()))
    return f"its {full_name(type(head))} {_READS}" if is_mixing else None


def has_known_heads(model: Any) -> bool:
    """Whether it is one of NeMo's models that mask, with NeMo's `forward` and no part added."""
    if not isinstance(model, _MASKING_MODELS) or is_foreign(type(model).forward) or mixing_head_reason(model):
        return False
    added = (part for name, part in model._modules.items() if name not in _ELSEWHERE and name not in _HEADS)
    return not any(part is not None and next(part.parameters(), None) is not None for part in added)


class PaddingReaders:
    """Follows who receives one encoder's output."""

    def __init__(self) -> None:
        self._heads: tuple[dict[str, nn.Module], Watch] | None = None
        self._reads: dict[Hashable, bool] = {}  # For each path of calls, what its backward passes have shown.
        self._evidence: list[tuple[Hashable, Tensor]] = []
        self._watched_path: Hashable = None
        self._heads_take_single_frames = True
        self._last_decision: tuple[str | None, Hashable] = None, None

    def reason(self, encoder: Any, time: int, length: Tensor | None) -> str | None:
        """Why this call's padded frames must be stock's."""
        if torch._C._current_graph_task_id() >= 0:  # A checkpoint repeats the call, and needs the same path.
            reason, self._watched_path = self._last_decision
            return reason
        reason = self._receiver_reason(encoder)
        if reason and (length is None or bool((length >= time).all())):
            reason = None  # There is no padding.
        self._last_decision = reason, self._watched_path
        return reason

    def observe(self, encoded: Tensor, length: Tensor, is_packed: bool = False) -> Tensor:
        """Note, with no wait for the device, whether the loss gives the padded frames a gradient."""
        path, self._watched_path = self._watched_path, None
        if path is None or not encoded.requires_grad:
            return encoded
        is_padding = torch.arange(encoded.shape[2], device=encoded.device) >= length[:, None]
        if is_packed:  # At zero a square or a ReLU has no gradient, and would not show.
            encoded = encoded.masked_fill(is_padding[:, None], 1.0)

        def note(gradient: Tensor | None) -> None:
            if gradient is not None:
                is_read = (gradient.abs() > 0).any(dim=1)
                is_telling = is_padding.any() & (is_read & ~is_padding).any()
                self._evidence.append((path, torch.stack([is_telling, (is_read & is_padding).any()])))

        encoded.register_hook(note)
        return encoded

    def _receiver_reason(self, encoder: Any) -> str | None:
        *forwards, receiver = _callers()
        owners, owner = [caller_of(frame) for frame in forwards], caller_of(receiver)
        if not (encoder.is_switched or owners or isinstance(owner, nn.Module)):
            return None  # Whoever calls our class by its name has been told of the zeros.
        if any(has_hooks(module, HOOKS[1:]) for module in (encoder, *owners)):
            return f"a hook on it or on the model {_READS}"
        is_nemos = _is_nemos(receiver)
        if not owners and isinstance(owner, SortformerEncLabelModel) and is_nemos and _is_nemos(receiver.f_back):
            owners = [owner] if not is_foreign(owner.forward_infer) else []  # It masks its own output.
        is_known = len(owners) == 1 and has_known_heads(owners[0])
        if is_known and (change := self._changed_head(owners[0])):
            return change
        if (is_known := is_known and self._heads_take_single_frames) and is_nemos:
            return None
        if not is_nemos and isinstance(owner, nn.Module):  # Its loss may change from step to step.
            return f"{type(owner).__name__}.{receiver.f_code.co_name} {_READS}"
        parts = (id(part) for each in owners for part in each._modules.values())  # A new head starts afresh.
        path = (is_nemos, *(frame.f_code for frame in forwards or [receiver]), *parts)
        if (reason := self._gradient_reason(encoder, path, is_nemos)) is None:
            encoder.guard.say_once(_NOT_STOCKS)
        return reason

    def _changed_head(self, model: nn.Module) -> str | None:
        heads = {f"model.{name}": part for name, part in model._modules.items() if name in _HEADS and part is not None}
        if "model.joint" in heads:
            del heads["model.decoder"]  # A transducer's sees only the transcripts.
        if self._heads is None or self._heads[0] != heads or self._heads[1].has_changed():
            children = (child for part in heads.values() for child in part.named_children())
            metrics = {name for name, child in children if isinstance(child, Metric)}
            self._heads = heads, Watch(heads, (*metrics, *PEFT_STATE, "hypotheses"), serves_peft=True)
            self._heads_take_single_frames = all(map(_takes_single_frames, self._heads[1].parts.values()))
        return (change := self._heads[1].customisation) and f"{change.partition(',')[0]}, which {_READS}"

    def _gradient_reason(self, encoder: Any, path: tuple[Any, ...], is_nemos: bool) -> str | None:
        while self._evidence:
            shown_path, findings = self._evidence.pop()
            is_telling, is_read = findings.tolist()
            if is_read or (is_telling and shown_path not in self._reads):
                self._reads[shown_path] = is_read
        if reads := self._reads.get(path):
            return "the head or the loss reads padded frames"
        if encoder.is_access_enabled(vars(encoder).get("model_guid")):
            return f"what takes its layers' outputs {_READS}"
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in encoder.parameters()):
            self._watched_path = path
            return "no backward pass has shown yet that padded frames are ignored" if reads is None else None
        # NeMo's code reads without gradients what it read with them. A script may do anything with them.
        return None if is_nemos and reads is not None else f"its caller {_READS}, and no gradient tells"


def caller_of(frame: FrameType) -> Any:
    """The object whose method runs in `frame`, or None."""
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None


def _callers() -> list[FrameType]:
    """The `forward` of each module that is calling, from the inside, and then the code that receives their output."""
    frames, frame = [], sys._getframe(1)
    while frame.f_back is not None:
        if not frame.f_globals.get("__name__", "").startswith(_PASSES_ON):
            if frame.f_code.co_name != "forward" or not isinstance(caller_of(frame), nn.Module):
                break
            frames.append(frame)
        frame = frame.f_back
    return [*frames, frame]


def _is_nemos(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__name__", "").startswith(("nemo.", "nemo_ext."))


def _takes_single_frames(module: Any) -> bool:
    """NeMo's own classes are given their masks."""
    is_pointwise = type(module) is nn.Conv1d and module.kernel_size == (1,)
    return is_pointwise or isinstance(module, _FRAME_BY_FRAME) or not type(module).__module__.startswith("torch.")


def _mixes_frames(module: nn.Module) -> bool:
    is_wide = isinstance(module, nn.Conv1d) and module.kernel_size != (1,)
    return is_wide or isinstance(module, nn.RNNBase | nn.BatchNorm1d | nn.SyncBatchNorm | nn.GroupNorm)
