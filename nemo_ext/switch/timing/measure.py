"""Timing one call, forward and backward. It runs on copies of our module and of stock's, so the job is not affected."""

import math
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nemo_ext.ops.activation_budget import free_bytes
from nemo_ext.ops.devices import now
from nemo_ext.switch.free_loss import free_loss
from nemo_ext.switch.guard import Guard, isolated_copy, shallow_copy, stock_twin
from nemo_ext.switch.timing.calls import Call
from nemo_ext.switch.timing.saved_tensors import SavedTensors

_MOST_ROUNDS = 3
_MOST_LAYERS = 4  # A deeper encoder's cost is extrapolated.
_SAFE_SHARE = 0.5  # of the free memory. Stock's module runs only if its estimated peak is under this.


class Cost(NamedTuple):
    seconds: float
    kept_bytes: float


class Result(NamedTuple):
    """`remark` says how the timed work differs from the whole call, if it does."""

    stock: Cost
    ours: Cost
    remark: str = ""

    @property
    def speed_up(self) -> float:
        return self.stock.seconds / self.ours.seconds


def fitting_rows(feature: str, module: Any, call: Call) -> Call | None:
    """The call with its rows halved until stock's module has room for them, or None if one row is too much.

    The need is estimated beforehand, because a CPU that runs out of memory kills the process instead of raising.
    """
    while _stock_bytes(feature, module, call) > _SAFE_SHARE * free_bytes(call.example.device):
        if len(call.example) == 1:
            return None
        call = call.every_other_row()
    return call


def compare(feature: str, module: Any, call: Call) -> Result:
    """The time and the saved bytes of `call`, for stock's module and for ours."""
    if feature == "encoder" and (layers := len(module.layers)) > _MOST_LAYERS:
        shallow, deep = (_time_both(_encoder_copy(module, call, depth), call) for depth in (1, _MOST_LAYERS))
        factor = (layers - _MOST_LAYERS) / (_MOST_LAYERS - 1)
        stock, ours = (
            Cost(*(high + factor * max(high - low, 0) for low, high in zip(*pair, strict=True)))
            for pair in zip(shallow[:2], deep[:2], strict=True)
        )
        return Result(stock, ours, f"from 1 and {_MOST_LAYERS} layers")
    if feature == "encoder":
        return _time_both(_encoder_copy(module, call, len(module.layers)), call)
    if feature == "joint":
        # Stock's loss takes seconds to compile on CUDA, and minutes to run on a CPU. So it is left out, unless stock
        # would win without it.
        result = _time_both(_joint_copy(module, call), call, frees_loss=True)._replace(remark="without stock's loss")
        return result if result.speed_up >= 1 else _time_both(_joint_copy(module, call), call)
    return _time_both(_copy(module, call), call)


def _time_both(ours: Any, call: Call, frees_loss: bool = False) -> Result:
    """The first pass of each warms it up and counts its memory. While ours is slower, both are timed again."""
    stock = stock_twin(ours)
    if frees_loss:
        stock._loss = isolated_copy(ours.loss)  # Ours must keep the real one.
    with free_loss(SimpleNamespace(joint=stock, loss=stock.loss)) if frees_loss else nullcontext():
        stock_bytes, our_bytes = _kept_bytes(stock, call), _kept_bytes(ours, call)
        stock_seconds = our_seconds = math.inf
        for _ in range(_MOST_ROUNDS):
            stock_seconds = min(stock_seconds, _seconds(stock, call))
            our_seconds = min(our_seconds, _seconds(ours, call))
            if our_seconds < stock_seconds:
                break
    return Result(Cost(stock_seconds, stock_bytes), Cost(our_seconds, our_bytes))


def _seconds(module: Any, call: Call) -> float:
    inputs, device = _fresh_inputs(call), call.example.device
    started = now(device)
    _backward(module, inputs, _forward(module, inputs, call))
    return now(device) - started


def _kept_bytes(module: Any, call: Call) -> int:
    inputs, saved = _fresh_inputs(call), SavedTensors()
    with saved:
        output = _forward(module, inputs, call)
    kept = saved.bytes_alive(besides=(*module.parameters(), *module.buffers()))
    _backward(module, inputs, output)
    return kept


def _fresh_inputs(call: Call) -> dict[str, Any]:
    """Stock's front end dithers its input in place."""
    return {name: each.clone() if isinstance(each, Tensor) else each for name, each in call.inputs.items()}


def _forward(module: Any, inputs: dict[str, Any], call: Call) -> Tensor:
    """Calls `forward` directly, so that the script's hooks on the module do not run."""
    autocast = torch.autocast(call.example.device.type, call.autocast_dtype) if call.autocast_dtype else nullcontext()
    with torch.set_grad_enabled(call.has_gradients), autocast:
        output = type(module).forward(module, **inputs)
    return output if isinstance(output, Tensor) else output[0]


def _backward(module: Any, inputs: dict[str, Any], output: Tensor) -> None:
    if output.requires_grad:
        sources = [each for each in (*inputs.values(), *module.parameters()) if getattr(each, "requires_grad", False)]
        torch.autograd.grad(output, sources, torch.ones_like(output), allow_unused=True)


class _AlreadyCompared(Guard):
    """The guard of a copy. The original has been compared with stock's, and has logged what there is to say."""

    def mismatch(self, *_: Any, **__: Any) -> None:
        return None

    def log_once(self, *_: Any, **__: Any) -> None:
        pass


def _copy(module: Any, call: Call) -> Any:
    new = isolated_copy(module)
    vars(new).update(call.attributes, _guard=_AlreadyCompared(module.checks, module.guard.stock_class))
    return new


def _encoder_copy(encoder: Any, call: Call, depth: int) -> Any:
    """A copy with only the last `depth` layers. Scripts often freeze the first ones, which would then cost less."""
    new = shallow_copy(encoder)
    new.layers, new.layer_drop_probs = nn.ModuleList(encoder.layers[-depth:]), [0.0] * depth
    new.sync_max_audio_length, new.recompute, new.activation_budget = False, encoder.recompute is True, None
    return _copy(new, call)


def _joint_copy(joint: Any, call: Call) -> Any:
    """A copy that computes its own loss. If stock's is not fused, all the rows make one sub-batch."""
    new = shallow_copy(joint)
    new._loss, new._wer = call.attributes["loss"], nn.Identity()
    new._fused_batch_size = joint._sub_batch_size or len(call.example)
    new._fuse_loss_wer = True
    new = _copy(new, call._replace(attributes={}))
    vars(new.loss).pop("reduce", None)  # Bucketing and exact evaluation wrap this, to count the job's losses.
    return new


def _stock_bytes(feature: str, module: Any, call: Call) -> int:
    """An upper bound on the peak memory of stock's copy, at 4 bytes a value.

    The other factors are generous counts of the tensors of each size that are alive at once.
    """
    example, rows = call.example, len(call.example)
    if feature == "joint":
        cells = rows * example.shape[2] * call.inputs["decoder_outputs"].shape[2]
        return 4 * cells * 5 * sum(module.joint_net[-1].weight.shape)
    if feature != "encoder":
        return 4 * 32 * example.numel()
    if call.inputs["bypass_pre_encode"]:
        frames, subsampling = example.shape[1], 0
    else:
        frames = example.shape[2] // module.subsampling_factor + 1
        subsampling = 2 * example.numel() * module.pre_encode.conv[0].out_channels
    layer = module.layers[-1]
    keys = 2 * max(module.att_context_size) + 1 if module.self_attention_model == "rel_pos_local_attn" else frames
    per_frame = 32 * module.d_model + 8 * layer.feed_forward1.linear1.out_features + 8 * layer.self_attn.h * keys
    gradients = sum(weight.numel() for weight in layer.parameters())
    return 4 * (subsampling + _MOST_LAYERS * (rows * frames * per_frame + gradients))
