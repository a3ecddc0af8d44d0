"""Weighting each rank's gradient so that DDP's average is the gradient of one process on the real utterances.

A rank's loss term is a mean, `sum / count`. One process would compute `all ranks' sums / all ranks' counts`, and DDP
divides by the number of ranks, so the term's gradient is multiplied by

    weight = ranks * count_share * coverage

`count_share` is the rank's count over all the ranks' counts: 0 on a dummy batch. `coverage` is the share of the
utterances on ranks that computed the term at all; EMTTS drops its phoneme loss on random ranks, and the others must
not make up for that. A summed term has `weight = ranks`.

The whole loss gets the weight of a term that counts utterances, and any other term the ratio of its own weight to that.
Hooks scale the gradients and leave the loss values alone, so logs keep their meaning.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, distributed

from nemo_ext.errors import cannot_serve
from nemo_ext.families import family_of
from nemo_ext.families.base import Denominator, Family


def why_not_weighted(model: object) -> str | None:
    if (family := family_of(model)) is None:
        return f"it cannot tell what the loss of {type(model).__name__} divides by, and so cannot weight the ranks"
    return family.why_loss_is_unknown()


class StepWeights:
    """The weights of one training step. Create it before the forward pass."""

    def __init__(self, family: Family, batch: Any, is_dummy: bool) -> None:
        self._family, self._is_dummy = family, is_dummy
        self._utterances = family.utterances(batch)
        self._terms = {term.name: term for term in family.loss_terms()}
        self._counts: dict[str, Tensor] = {}
        self._corrections: dict[str, Tensor] = {}
        self._undo = ExitStack()
        self._undo.enter_context(family.watching_losses(self._on_term))

    def apply(self, loss: Tensor) -> None:
        """Call on every rank between the forward and the backward pass. The counts never leave the device."""
        self.close()
        if reason := self._family.why_reports_are_missing(list(self._terms.values()), set(self._counts)):
            raise cannot_serve("LengthBucketing", reason)
        # Every rank lists the same terms, even one that it did not compute in this step.
        counted = [name for name, term in self._terms.items() if term.denominator is Denominator.OWN_COUNT]
        summed = [name for name, term in self._terms.items() if term.denominator is Denominator.NONE]
        utterance_share, term_shares = self._shares(counted, loss.device)

        per_utterance_share = torch.where(utterance_share > 0, 1 / utterance_share, 0)
        self._corrections = dict(zip(counted, term_shares * per_utterance_share, strict=True))
        self._corrections |= dict.fromkeys(summed, per_utterance_share)
        weight = distributed.get_world_size() * utterance_share
        loss.register_hook(lambda gradient: gradient * weight.to(gradient.dtype))

    def close(self) -> None:
        self._undo.close()

    def _shares(self, counted: list[str], device: torch.device) -> tuple[Tensor, Tensor]:
        """This rank's share of the utterances, and `count_share * coverage` for each of the `counted` terms."""
        utterances = torch.full((), self._utterances, dtype=torch.float32, device=device)
        absent = torch.zeros_like(utterances)
        counts = torch.stack([utterances, *(self._counts.get(name, absent).float() for name in counted)])
        covered_utterances = utterances * (counts > 0)
        own = torch.stack([counts, covered_utterances]) * (not self._is_dummy)
        totals = own.clone()
        distributed.all_reduce(totals)
        (own_counts, _), (total_counts, total_covered) = own, totals
        count_shares = own_counts / total_counts.clamp(min=1)
        total_utterances = total_counts[0]
        shares = count_shares * total_covered / total_utterances
        return shares[0], shares[1:]

    def _on_term(self, name: str, loss: Tensor, count: Tensor) -> None:
        self._counts[name] = count
        if loss.requires_grad and self._terms[name].denominator is not Denominator.UTTERANCES:
            loss.register_hook(lambda gradient: gradient * self._corrections[name].to(gradient.dtype))
