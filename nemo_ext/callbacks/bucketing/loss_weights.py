"""Weighting each rank's gradient so that DDP's average is the gradient of one process on the real utterances.

Hooks scale the gradients and leave the loss values alone, so logs keep their meaning.
"""

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, distributed, nn

from nemo_ext.callbacks.loaders import losses


def why_not_weighted(model: nn.Module) -> str | None:
    if losses.is_emtts(model):
        return None
    if losses.is_ctc_or_transducer(model):
        return losses.why_not_a_known_reduction(model)
    return f"it cannot tell what the loss of {type(model).__name__} divides by, and so cannot weight the ranks"


class StepWeights:
    """The weights of one training step. Create it before the forward pass.

    The whole loss is weighted by the rank's share of the utterances. A term that divides by something else, as one
    half of a hybrid loss may, gets a correction on top.
    """

    def __init__(self, model: nn.Module, batch: Any, is_dummy: bool) -> None:
        self._is_dummy = is_dummy
        self._undo = ExitStack()
        self._corrections: dict[str, Tensor] = {}
        self._summed: list[str] = []
        # Every rank lists the same terms, even one that it does not compute in this step.
        self._denominators: dict[str, Tensor | int] = {}
        if losses.is_emtts(model):
            self._utterances = len(batch["text_lens"])
            self._denominators = {losses.EMTTS_AUDIO_LOSS: 0, losses.EMTTS_PHONEME_LOSS: 0}
            losses.watch_emtts_losses(model, self._on_masked_loss, self._undo)
            return
        self._utterances = len(batch[3])
        for name, module in losses.loss_modules(model).items():
            if (reduction := losses.reduction_of(module)) == losses.TOKEN_MEAN:
                self._denominators[name] = batch[3].sum()
            elif reduction == losses.SUM:
                self._summed.append(name)
            else:
                continue
            self._undo.enter_context(module.register_forward_hook(functools.partial(self._on_loss_module, name)))

    def apply(self, loss: Tensor) -> None:
        """Call on every rank between the forward and the backward pass. The counts never leave the device."""
        self.close()
        count = functools.partial(torch.as_tensor, dtype=torch.float32, device=loss.device)
        utterances = count(self._utterances)
        rows = [torch.stack([utterances, utterances])]
        for denominator in map(count, self._denominators.values()):
            rows.append(torch.stack([denominator, utterances * (denominator > 0)]))
        own = torch.stack(rows) * (not self._is_dummy)
        total = own.clone()
        distributed.all_reduce(total)
        shares = own[:, 0] / total[:, 0].clamp(min=1)
        # EMTTS drops its phoneme loss on random ranks. The others must not make up for it.
        shares = shares * total[:, 1] / total[0, 1]
        per_share = torch.where(shares[0] > 0, 1 / shares[0], 0)
        self._corrections = dict(zip(self._denominators, shares[1:] * per_share, strict=True))
        self._corrections.update(dict.fromkeys(self._summed, per_share))
        weight = shares[0] * distributed.get_world_size()
        loss.register_hook(lambda gradient: gradient * weight.to(gradient.dtype))

    def close(self) -> None:
        self._undo.close()

    def _on_masked_loss(self, name: str, loss: Tensor, denominator: Tensor) -> None:
        self._denominators[name] = denominator
        self._correct(name, loss)

    def _on_loss_module(self, name: str, module: nn.Module, inputs: Any, loss: Tensor) -> None:
        self._correct(name, loss)

    def _correct(self, name: str, loss: Tensor) -> None:
        if loss.requires_grad:
            loss.register_hook(lambda gradient: gradient * self._corrections[name].to(gradient.dtype))
