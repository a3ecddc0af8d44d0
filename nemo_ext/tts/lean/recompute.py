"""`model.recompute`: which layers of the decoder and the local transformer run again in a step's backward pass.

The decoder may be of any family, so what a layer keeps is measured on the current batch, as the first layer of its
kind runs. The decoder's layers are recomputed first, since they free more memory per FLOP.

`model.activation_budget` covers all that the forward pass keeps: embeddings, layers, logits and autocast's copies of
the weights. The backward pass needs room for the gradients and one layer besides.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from nemo.utils import logging, logging_mode
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from nemo_ext.attributes import overridden
from nemo_ext.errors import InputError
from nemo_ext.ops.activation_budget import ActivationBudget, LayerBytes, missing_gradient_bytes
from nemo_ext.tts.options import Config, setting

_FLOAT, _INDEX = 4, 8  # Bytes.
_GENERATOR_STATE = 8192  # At most this many bytes stay with each recomputed layer.
_Kind = tuple[torch.Size, ...]  # The shapes of a layer's weights.


def budget_of(config: Config) -> ActivationBudget:
    recompute, limit = setting(config, "recompute", "auto"), setting(config, "activation_budget")
    return ActivationBudget.from_options(recompute, limit, "model.")


class Recomputation(ExitStack):
    """The choice for one training step. Enter it as the step begins.

    Attributes:
        local_layers: how many layers of the local transformer to recompute, once the decoder has run.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.local_layers = 0
        self._model, self._budget = model, budget_of(model.cfg)
        self._layers: list[nn.Module] = list(getattr(model.decoder, "layers", ()))
        if self._budget.recompute and (reason := _unsupported_reason(model, self._layers)):
            if self._budget.recompute is True or self._budget.limit:
                raise InputError(f"no layer can be recomputed, because {reason}; set model.recompute=false.")
            logging.info(f"model.recompute=auto does nothing, because {reason}.", mode=logging_mode.ONCE)
            self._budget = ActivationBudget(recompute=False)
        self._counted: set[int] = set()  # The addresses of the weights, and of what is in `_kept` already.
        self._kept = 0  # So far in this step.
        self._kinds: list[_Kind] = []
        self._bytes_by_kind: dict[_Kind, LayerBytes] = {}
        self._recomputed_until = 0  # The index of the first decoder layer that is not recomputed.
        self._audio_steps = self._phoneme_steps = 0

    def __enter__(self) -> Self:
        if self._budget.recompute == "auto":
            self._counted = {weight.untyped_storage().data_ptr() for weight in self._model.parameters()}
            self._kinds = [tuple(weight.shape for weight in layer.parameters()) for layer in self._layers]
            if self._budget.limit:  # Otherwise the device's free memory shows what the embeddings keep.
                self.enter_context(self._counting())
        return self

    @contextmanager
    def in_decoder(self, *, audio_steps: int, phoneme_steps: int) -> Iterator[None]:
        """Around the decoder's call. The arguments say how many steps the heads will get."""
        self.close()
        self._audio_steps, self._phoneme_steps = audio_steps, phoneme_steps
        if self._budget.recompute is True:
            self._recomputed_until, self.local_layers = len(self._layers), len(_local_layers(self._model))
        with ExitStack() as undo:
            for index, layer in enumerate(self._layers if self._budget.recompute else ()):
                undo.enter_context(overridden(layer, "forward", functools.partial(self._run, index, layer.forward)))
            yield

    def _run(self, index: int, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._kinds and self._kinds[index] not in self._bytes_by_kind:
            self._count(hidden)
            before = self._kept
            with self._counting():
                output = forward(hidden, *args, **kwargs)
            kept = self._kept - before + hidden.nbytes
            self._bytes_by_kind[self._kinds[index]] = LayerBytes(kept, hidden.nbytes + _GENERATOR_STATE)
            self._plan(index + 1, hidden)
            return output
        is_recomputed = index < self._recomputed_until
        if self._kinds:
            sizes = self._bytes_by_kind[self._kinds[index]]
            self._kept += sizes.kept_if_recomputed if is_recomputed else sizes.kept
        run = functools.partial(checkpoint, forward, use_reentrant=False) if is_recomputed else forward
        return run(hidden, *args, **kwargs)

    def _plan(self, first: int, hidden: Tensor) -> None:
        """Choose among the decoder's layers from `first` on, and the local transformer's."""
        model, device = self._model, hidden.device
        largest = max(sizes.kept for sizes in self._bytes_by_kind.values())
        decoder = [self._bytes_by_kind.get(kind, LayerBytes(largest, largest)) for kind in self._kinds[first:]]
        is_mixed = torch.is_autocast_enabled(device.type)
        element = torch.get_autocast_dtype(device.type).itemsize if is_mixed else hidden.element_size()
        cast = element if is_mixed else 0  # Autocast keeps a copy of each weight.
        local = [_local_layer_bytes(model, layer, self._audio_steps, element, cast) for layer in _local_layers(model)]

        other = _heads_bytes(model, self._audio_steps, self._phoneme_steps, element, cast)
        rows, steps, width = hidden.shape
        other += rows * steps * (2 * width + 2 + steps) * _FLOAT  # The decoder's last norm, and its mask.
        reserve = 0
        if self._budget.limit:
            other += self._kept
        else:
            # Autocast holds the copies of recomputed layers too, until the forward pass ends.
            reserve = missing_gradient_bytes(model) + cast * _parameter_count(model.decoder)
        count = self._budget.layers_to_recompute(decoder + local, device, other_kept=other, reserve=reserve)
        self._recomputed_until, self.local_layers = first + count, max(count - len(decoder), 0)

    def _counting(self) -> saved_tensors_hooks:
        return saved_tensors_hooks(self._count, lambda tensor: tensor)

    def _count(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._counted:
            self._counted.add(storage.data_ptr())
            self._kept += storage.nbytes()
        return tensor.detach()  # An output that held its own node would never be freed.


def _unsupported_reason(model: Any, layers: list[nn.Module]) -> str | None:
    if not layers:
        return f"a {type(model.decoder).__name__} has no `layers`"
    # A compiled graph would be traced again for each step's choice.
    if any(hasattr(part, "_orig_mod") or part._compiled_call_impl for part in (model.decoder, *layers)):
        return "the decoder is compiled"
    # Its own second pass may bypass our `forward`, and would then not repeat the first.
    if any(getattr(part, "gradient_checkpointing", False) for part in (model.decoder, *layers)):
        return "the decoder's own gradient checkpointing is on"
    if any(type(weight) is not nn.Parameter for weight in model.parameters()):
        return "some weights are sharded or quantized"
    return None


def _local_layers(model: Any) -> list[Any]:
    return list(model.local_transformer.layers) if hasattr(model, "local_transformer") else []


def _local_layer_bytes(model: Any, layer: Any, steps: int, element: int, cast: int) -> LayerBytes:
    """An upper bound for `CausalPass`. `element` is the size of a product's operand, and `cast` of a weight's copy."""
    codebooks = len(model.audio_embeddings)
    width, wide = layer.pos_ff.proj.conv.in_channels, layer.pos_ff.proj.conv.out_channels
    norms = 2 * (width + 2) * _FLOAT
    operands = (6 * width + 2 * wide) * element  # Of three projections, attention, the activation and the last product.
    attention_weights = layer.self_attention.n_heads * codebooks * (_FLOAT + cast)
    copies, positions = cast * _parameter_count(layer), steps * codebooks
    return LayerBytes(
        kept=positions * (norms + operands + attention_weights) + copies,
        kept_if_recomputed=positions * width * _FLOAT + copies + _GENERATOR_STATE,
    )


def _heads_bytes(model: Any, audio_steps: int, phoneme_steps: int, element: int, cast: int) -> int:
    """An upper bound for the heads and their losses, which keep their inputs and float32 log-probabilities."""
    codebooks = len(model.audio_embeddings)
    # Each head and projection, with how many inputs it gets.
    heads = [(model.audio_out_projection, audio_steps), (model.final_proj, audio_steps)]
    logits = audio_steps * model.final_proj.out_features
    if _local_layers(model):
        around = (
            model.audio_in_projection,
            model.local_transformer_in_projection,
            model.local_transformer_audio_out_projection,
        )
        heads += [(projection, audio_steps * codebooks) for projection in around]
        heads += [(head, audio_steps) for head in model.local_transformer_out_projections]
        logits *= 2
    if phoneme_steps:
        heads.append((model.phoneme_final_proj, phoneme_steps))
        logits += phoneme_steps * model.phoneme_final_proj.out_features
    inputs = sum(count * getattr(head, "in_features", 0) for head, count in heads)
    indices = 4 * (audio_steps * codebooks + phoneme_steps)  # Targets, known codes and the steps' places.
    return (
        inputs * element + logits * _FLOAT + indices * _INDEX + cast * sum(_parameter_count(head) for head, _ in heads)
    )


def _parameter_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
