"""One call, forward and backward, on a copy of our module and on a copy of stock's. The job sees nothing of it."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nemo_ext.ops.activation_budget import free_bytes
from nemo_ext.ops.devices import now
from nemo_ext.switch.free_loss import free_loss
from nemo_ext.switch.guard import Guard, shallow_copy, stock_twin
from nemo_ext.switch.timing.calls import Call

_MOST_ROUNDS = 3
_DEEPEST = 4  # layers of an encoder; its other layers would only cost time and memory
_SAFE_SHARE = 0.5  # of the free memory, for an estimate of stock's need


class Cost(NamedTuple):
    seconds: float
    kept_bytes: float


class Result(NamedTuple):
    """`remark` says what else than the whole call was timed."""

    stock: Cost
    ours: Cost
    remark: str = ""

    @property
    def speed_up(self) -> float:
        return self.stock.seconds / self.ours.seconds


def fitting_rows(feature: str, module: Any, call: Call) -> Call | None:
    """The call with as many of its rows as stock's module surely has room for. A CPU gives no error to catch."""
    while _stock_bytes(feature, module, call) > _SAFE_SHARE * free_bytes(call.example.device):
        if len(call.example) == 1:
            return None
        call = call.every_other_row()
    return call


def compare(feature: str, module: Any, call: Call) -> Result:
    if feature == "encoder" and (layers := len(module.layers)) > _DEEPEST:
        shallow, deep = (_race(_encoder_copy(module, call, depth), call) for depth in (1, _DEEPEST))
        reach = (layers - _DEEPEST) / (_DEEPEST - 1)
        stock, ours = (
            Cost(*(high + reach * max(high - low, 0) for low, high in zip(*pair, strict=True)))
            for pair in zip(shallow[:2], deep[:2], strict=True)
        )
        return Result(stock, ours, f"from 1 and {_DEEPEST} layers")
    if feature == "encoder":
        return _race(_encoder_copy(module, call, len(module.layers)), call)
    if feature == "joint":
        # Stock's loss takes seconds to compile on CUDA, and minutes to run on a CPU, so it runs only if it matters.
        result = _race(_joint_copy(module, call), call, frees_loss=True)._replace(remark="without stock's loss")
        return result if result.speed_up >= 1 else _race(_joint_copy(module, call), call)
    return _race(_copy(module, call), call)


def _race(ours: Any, call: Call, frees_loss: bool = False) -> Result:
    """The first pass of each warms it up, and counts its memory. Noise only slows, so a loss is tried again."""
    pair, device = (stock_twin(ours), ours), call.example.device
    if frees_loss:
        pair[0]._loss = _private_copy(ours.loss)
    with free_loss(SimpleNamespace(joint=pair[0], loss=pair[0].loss)) if frees_loss else nullcontext():
        kept, seconds = [_kept_bytes(module, call) for module in pair], [float("inf")] * 2
        for _ in range(_MOST_ROUNDS):
            for side, module in enumerate(pair):
                inputs, started = _fresh_inputs(call), now(device)
                _backward(module, inputs, _forward(module, inputs, call))
                seconds[side] = min(seconds[side], now(device) - started)
            if seconds[1] < seconds[0]:
                break
    return Result(Cost(seconds[0], kept[0]), Cost(seconds[1], kept[1]))


def _kept_bytes(module: Any, call: Call) -> int:
    inputs, sizes = _fresh_inputs(call), {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = _forward(module, inputs, call)
    _backward(module, inputs, output)
    weights = {each.untyped_storage().data_ptr() for each in (*module.parameters(), *module.buffers())}
    return sum(size for address, size in sizes.items() if address not in weights)


def _fresh_inputs(call: Call) -> dict[str, Any]:
    """Stock's front end dithers its input in place."""
    return {name: each.clone() if isinstance(each, Tensor) else each for name, each in call.inputs.items()}


def _forward(module: Any, inputs: dict[str, Any], call: Call) -> Tensor:
    """Past the module's hooks, which are the job's."""
    autocast = torch.autocast(call.example.device.type, call.autocast_dtype) if call.autocast_dtype else nullcontext()
    with torch.set_grad_enabled(call.has_gradients), autocast:
        output = type(module).forward(module, **inputs)
    return output if isinstance(output, Tensor) else output[0]


def _backward(module: Any, inputs: dict[str, Any], output: Tensor) -> None:
    if output.requires_grad:
        sources = [each for each in (*inputs.values(), *module.parameters()) if getattr(each, "requires_grad", False)]
        torch.autograd.grad(output, sources, torch.ones_like(output), allow_unused=True)


class _AlreadyCompared(Guard):
    def mismatch(self, *_: Any, **__: Any) -> None:
        return None

    def say_once(self, *_: Any, **__: Any) -> None:
        pass


def _copy(module: Any, call: Call) -> Any:
    new = _private_copy(module)
    vars(new).update(call.attributes, _guard=_AlreadyCompared(module.checks, module.guard.stock_class))
    return new


def _encoder_copy(encoder: Any, call: Call, depth: int) -> Any:
    """With its last layers, since a script that freezes some freezes the first."""
    new = shallow_copy(encoder)
    new.layers, new.layer_drop_probs = nn.ModuleList(encoder.layers[-depth:]), [0.0] * depth
    new.sync_max_audio_length, new.recompute, new.activation_budget = False, encoder.recompute is True, None
    return _copy(new, call)


def _joint_copy(joint: Any, call: Call) -> Any:
    """A joint that is not fused does the work of one sub-batch of all the rows."""
    new = shallow_copy(joint)
    new._loss, new._wer = call.attributes["loss"], nn.Identity()
    new._fused_batch_size = joint._sub_batch_size or len(call.example)
    new._fuse_loss_wer = True
    new = _copy(new, call._replace(attributes={}))
    vars(new.loss).pop("reduce", None)  # Bucketing counts what passes through it.
    return new


def _private_copy(module: Any) -> Any:
    """It shares the weights' memory, but has statistics of its own, joins no collective and registers no tensor."""
    new = shallow_copy(module)
    new._modules = {name: child if child is None else _private_copy(child) for name, child in new._modules.items()}
    for name, weight in module._parameters.items():
        new._parameters[name] = None if weight is None else nn.Parameter(weight.detach(), weight.requires_grad)
    if isinstance(new, nn.BatchNorm1d | nn.SyncBatchNorm):
        new.__class__ = nn.BatchNorm1d
        new._buffers = {name: buffer.clone() for name, buffer in new.named_buffers()}
    vars(new)["model_guid"] = __name__
    return new


def _stock_bytes(feature: str, module: Any, call: Call) -> int:
    """More than stock's copy needs at its peak, in float32."""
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
    for_a_frame = 32 * module.d_model + 8 * layer.feed_forward1.linear1.out_features + 8 * layer.self_attn.h * keys
    gradients = sum(weight.numel() for weight in layer.parameters())
    return 4 * (subsampling + _DEEPEST * (rows * frames * for_a_frame + gradients))
