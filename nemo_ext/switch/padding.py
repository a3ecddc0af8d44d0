"""When the encoder may leave its padded frames zero, and so need not compute stock's."""

from itertools import takewhile
from typing import Any

from nemo.collections.asr.models import EncDecCTCModel, EncDecMultiTaskModel, EncDecRNNTModel, SortformerEncLabelModel
from torch import nn
from torchmetrics import Metric

from nemo_ext.switch.callers import caller_of, stack
from nemo_ext.switch.watch import HOOKS, PEFT_STATE, Watch, has_hooks, is_foreign

_MASKING_MODELS = (EncDecCTCModel, EncDecRNNTModel, EncDecMultiTaskModel, SortformerEncLabelModel)
# Parts that never see the encoder's frames.
_NOT_HEADS = {"preprocessor", "spec_augmentation", "encoder", "timestamps_asr_model"}
# Parts that take one frame at a time, or are given a mask.
_HEADS = {
    *("decoder", "joint", "ctc_decoder", "prompt_kernel", "loss", "ctc_loss"),
    *("encoder_decoder_proj", "transf_encoder", "transf_decoder", "log_softmax"),
    *("sortformer_modules", "transformer_encoder"),
}
# Methods of the model that are handed the frames.
_RECEIVERS = ("forward_infer", "add_interctc_losses")
# Modules whose code may lie between the step and the encoder. `torch.utils.checkpoint` may not: it calls the encoder
# again from another stack, and both calls must compute the same frames.
_TRANSPARENT_CALLERS = ("torch.nn.modules.", "torch._dynamo.", "wrapt", "nemo.", "nemo_ext.switch.", "nemo_ext.asr.")
_FRAME_BY_FRAME = (
    *(nn.Linear, nn.LayerNorm, nn.Dropout, nn.Embedding, nn.Identity, nn.BCELoss),
    *(nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterDict),
)


def may_zero_padding(encoder: Any) -> bool:
    """Whether the call of `encoder` that is under way may leave them zero."""
    if encoder.zero_padding is not None:
        return encoder.zero_padding
    return _stands_alone(encoder) or _is_padding_unread(encoder)


def _stands_alone(encoder: Any) -> bool:
    """Whether the user built our class by name, and no module has ever called it."""
    notes = encoder.guard.notes
    if encoder.is_switched or "_cfg" in vars(encoder) or notes.get("is held"):
        return False
    notes["is held"] = any(isinstance(each, nn.Module) and each is not encoder for each in map(caller_of, stack()))
    return not notes["is held"]


def _is_padding_unread(encoder: Any) -> bool:
    """Whether NeMo's own `training_step` is calling, with NeMo's own heads and no script's code in between."""
    frames = takewhile(lambda frame: frame.f_globals.get("__name__", "").startswith(_TRANSPARENT_CALLERS), stack())
    model = next((caller_of(frame) for frame in frames if frame.f_code.co_name == "training_step"), None)
    if not isinstance(model, _MASKING_MODELS) or model._modules.get("encoder") is not encoder:
        return False
    if has_hooks(encoder, HOOKS[1:]) or has_hooks(model, HOOKS[1:]) or encoder.access_cfg.get("save_encoder_tensors"):
        return False
    if any(is_foreign(getattr(model, name)) for name in _RECEIVERS if hasattr(type(model), name)):
        return False
    if any(callable(vars(model)[name]) for name in _HEADS & vars(model).keys()):  # a function in a module's place
        return False
    parts = {name: part for name, part in model._modules.items() if name not in _NOT_HEADS and part is not None}
    if "joint" in parts:
        parts.pop("decoder", None)  # A transducer's sees only the transcripts.
    known = encoder.guard.notes.get("heads")
    if known is None or known[0] != parts or known[1].has_changed():
        known = encoder.guard.notes["heads"] = parts, *_inspect_heads(parts)
    return known[2]


def _inspect_heads(parts: dict[str, nn.Module]) -> tuple[Watch, bool]:
    """A watch on the heads, and whether only known heads that ignore padding take the encoder's output."""
    heads = {name: part for name, part in parts.items() if name in _HEADS}
    metrics = {name for head in heads.values() for name, child in head.named_children() if isinstance(child, Metric)}
    watch = Watch(heads, (*metrics, *PEFT_STATE, "hypotheses"), serves_peft=True)
    has_others = any(list(part.parameters()) for name, part in parts.items() if name not in _HEADS)
    return watch, not (watch.customisation or has_others) and all(map(_ignores_padding, watch.parts.values()))


def _ignores_padding(module: Any) -> bool:
    """NeMo's own classes are given their masks, but an adapter's penalty is a mean over all frames."""
    if not type(module).__module__.startswith("torch."):
        return not hasattr(module, "adapter_strategy")
    return isinstance(module, _FRAME_BY_FRAME) or (type(module) is nn.Conv1d and module.kernel_size == (1,))
