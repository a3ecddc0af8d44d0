"""Weighting each rank's gradient so that DDP's average is the gradient of one process on the real utterances.

A rank with no data left for an epoch's last step runs a *dummy batch*, a repeated utterance that must not count.

A rank's loss term is a mean, `sum / count`. One process would compute `all ranks' sums / all ranks' counts`, and DDP
divides by the number of ranks, so the term's gradient is multiplied by

    weight = ranks * count_share * coverage

`count_share` is the rank's count over all the ranks' counts: 0 on a dummy batch. `coverage` is the share of the
utterances on ranks that computed the term at all; EasyMagpieTTS drops its phoneme loss on random ranks, and the others
must not make up for that. A summed term has `weight = ranks`.

A hook on the total loss applies the weight of a mean over utterances. A term with another denominator gets a second
hook, which corrects that to its own weight. Hooks scale only the gradients, so the logged losses are unchanged.
A term that counts tokens, frames or labels costs one small all-reduce a batch, which the host does not wait for.

Bucketing can fill a batch with utterances that have no tokens, such as noise clips of one length. The rank then uses a
count of 1, both to divide its term and as the numerator of `count_share`. The two cancel, so its sum still counts, as
in one process. If no rank has a token, the weight is 0.

Batch norm still sees a dummy batch. Without `sync_batchnorm` that moves only its own rank's running statistics. DDP
overwrites those with rank 0's, and rank 0 never has a dummy.
"""

from contextlib import ExitStack
from typing import Any

import torch
from nemo.utils import logging
from torch import Tensor, distributed

from nemo_ext.training.families import family_of
from nemo_ext.training.families.base import Denominator, Family
from nemo_ext.training.loader_callback import unsupported_run


def unweightable_reason(model: object) -> str | None:
    """Why the ranks' losses cannot be weighted for this model, or None."""
    if (family := family_of(model)) is None:
        return f"it cannot tell what the loss of {type(model).__name__} divides by, and so cannot weight the ranks"
    return family.unsupported_loss_reason()


class LossWeighting:
    """Weights each training step of a run, and remembers whether one had no tokens."""

    def __init__(self) -> None:
        self._step: StepWeights | None = None
        self._had_empty_step: Tensor | bool = False
        self._has_reported = False

    def begin_step(self, model: object, batch: Any, ranks: int, weight: float) -> None:
        self.end_step()
        family = family_of(model)
        if family is not None and (ranks > 1 or family.may_divide_by_zero()):
            self._step = StepWeights(family, batch, weight=weight, ranks=ranks)

    def apply(self, loss: Tensor) -> None:
        if self._step is not None:
            self._step.apply(loss)
            self._had_empty_step = self._had_empty_step | self._step.is_empty

    def end_step(self) -> None:
        if self._step is not None:
            self._step.close()
            self._step = None

    def report_empty_steps(self) -> None:
        """Call once an epoch: reading the flag makes the host wait for the device."""
        if not self._has_reported and self._had_empty_step:
            self._has_reported = True
            logging.warning(
                "LengthBucketing: a step had no tokens, only empty transcripts. A loss that divides by its tokens "
                "(mean_volume) adds no gradient in such a step; mean_batch would learn from it."
            )


class StepWeights:
    """The weights of one training step. Create it before the forward pass.

    Args:
        weight: the weight of a mean over utterances, 0 for a dummy batch. The batch plan knows it, so such terms
            need no collective.
    """

    def __init__(self, family: Family, batch: Any, *, weight: float = 1.0, ranks: int = 1) -> None:
        self.is_empty: Tensor | bool = False
        self._family, self._weight, self._ranks = family, weight, ranks
        self._utterances = family.utterances(batch)
        self._terms = {term.name: term for term in family.loss_terms()}
        self._counts: dict[str, Tensor] = {}
        self._corrections: dict[str, Tensor | float] = {}
        self._undo = ExitStack()
        self._undo.enter_context(family.clamp_denominators())
        self._undo.enter_context(family.hook_losses(self._on_term))

    def apply(self, loss: Tensor) -> None:
        """Call on every rank between the forward and the backward pass. The counts never leave the device."""
        self.close()
        if reason := self._family.missing_term_reason(list(self._terms.values()), set(self._counts)):
            raise unsupported_run("LengthBucketing", reason)
        # Every rank lists the same terms, even one that it did not compute in this step.
        counted = [name for name, term in self._terms.items() if term.denominator is Denominator.ELEMENTS]
        summed = [name for name, term in self._terms.items() if term.denominator is Denominator.NONE]
        ranks_over_weight = self._ranks / self._weight if self._weight else 0.0
        self._corrections = dict.fromkeys(summed, ranks_over_weight)
        if counted:
            self._corrections |= zip(counted, self._shares(counted, loss.device) * ranks_over_weight, strict=True)
        if (weight := self._weight) != 1:
            loss.register_hook(lambda gradient: gradient * weight)

    def close(self) -> None:
        self._undo.close()

    def _shares(self, counted: list[str], device: torch.device) -> Tensor:
        """`count_share * coverage` for each of the `counted` terms, from one all-reduce."""

        def on_device(value: int) -> Tensor:  # `torch.tensor` would make the host wait for the copy.
            return torch.full((), value, dtype=torch.float32, device=device)

        counts = [self._counts[name].float() if name in self._counts else on_device(0) for name in counted]
        covered = [on_device(self._utterances * (name in self._counts)) for name in counted]
        own = torch.stack([*counts, *covered, on_device(self._utterances)]) * (self._weight > 0)
        totals = own.clone()
        if self._ranks > 1:
            distributed.all_reduce(totals)
        total_counts, total_covered, total_utterances = totals.split(len(counted))
        self.is_empty = ((total_counts == 0) & (total_covered > 0)).any()
        divisors = own[: len(counted)].clamp(min=1)
        count_shares = torch.where(total_counts > 0, divisors / total_counts, 0)
        return count_shares * total_covered / total_utterances

    def _on_term(self, name: str, loss: Tensor, count: Tensor) -> None:
        self._counts[name] = count
        if loss.requires_grad and self._terms[name].denominator is not Denominator.UTTERANCES:
            loss.register_hook(lambda gradient: (gradient * self._corrections[name]).to(gradient.dtype))
