"""What CTC, transducer and hybrid models share: a batch of audio and tokens, and losses with NeMo's reductions."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_ext.attributes import overridden
from nemo_ext.training.families.base import Denominator, Family, LossListener, LossTerm
from nemo_ext.training.families.recognition import LOSS_NAME, RecognitionScorer
from nemo_ext.training.families.scorer import UTTERANCES, Scorer, refusal, unknown_family
from nemo_ext.training.totals import Totals

PER_UTTERANCE, PER_TOKEN = "mean_batch", "mean_volume"
_DENOMINATORS = {
    PER_UTTERANCE: Denominator.UTTERANCES,
    "mean": Denominator.UTTERANCES,
    PER_TOKEN: Denominator.OWN_COUNT,
    "sum": Denominator.NONE,
}
_TOKENS = "tokens"


class Batch(NamedTuple):
    audio: Tensor
    audio_lengths: Tensor
    tokens: Tensor
    token_lengths: Tensor

    @classmethod
    def of(cls, batch: Any) -> "Batch":
        """By index, as DALI's batches need. Sample numbers or prompts may follow."""
        return cls(*(batch[index] for index in range(len(cls._fields))))


class ReducedLoss(ABC):
    """One of a model's loss modules, under the model's attribute `name`."""

    def __init__(self, name: str, module: Any, *, is_optional: bool = False) -> None:
        self.name, self.module, self.is_optional = name, module, is_optional

    @property
    @abstractmethod
    def reduction(self) -> str | None: ...

    @abstractmethod
    def watching(self, listener: LossListener) -> AbstractContextManager[object]: ...

    @abstractmethod
    def averaging_utterances(self) -> AbstractContextManager[object]:
        """In the block, the module gives the mean over utterances, whatever its own reduction."""

    @property
    def may_divide_by_zero(self) -> bool:
        return self.reduction == PER_TOKEN and hasattr(self.module, "reduce")

    def avoiding_zero_denominators(self) -> AbstractContextManager[object]:
        if not self.may_divide_by_zero:
            return nullcontext()
        reduce = self.module.reduce

        def finite(losses: Tensor | list[Tensor], target_lengths: Tensor | list[Tensor]) -> Tensor:
            lengths = joined(target_lengths)
            # NeMo divides by the sum of the lengths, or else each loss by its own.
            divisors = lengths.sum() if self.reduction == PER_TOKEN else lengths
            return reduce(joined(losses), divisors.clamp(min=1))

        return overridden(self.module, "reduce", finite)


def joined(rows: Tensor | list[Tensor]) -> Tensor:
    """A fused joint gives `reduce` a tensor for each sub-batch."""
    return torch.cat(rows) if isinstance(rows, list) else rows


class TranscribingFamily(Family):
    @abstractmethod
    def losses(self) -> list[ReducedLoss]: ...

    def utterances(self, batch: Any) -> int:
        return len(Batch.of(batch).token_lengths)

    def why_loss_is_unknown(self) -> str | None:
        for loss in self.losses():
            if loss.reduction not in _DENOMINATORS:
                return f"its `{loss.name}` has reduction {loss.reduction!r}, not mean_batch, mean_volume, mean or sum"
        return None

    def loss_terms(self) -> list[LossTerm]:
        return [LossTerm(loss.name, _DENOMINATORS[str(loss.reduction)], loss.is_optional) for loss in self.losses()]

    @contextmanager
    def watching_losses(self, listener: LossListener) -> Iterator[None]:
        with ExitStack() as stack:
            for loss in self.losses():
                stack.enter_context(loss.watching(listener))
            yield

    def may_divide_by_zero(self) -> bool:
        return self.why_loss_is_unknown() is None and any(loss.may_divide_by_zero for loss in self.losses())

    @contextmanager
    def avoiding_zero_denominators(self) -> Iterator[None]:
        with ExitStack() as stack:
            for loss in self.losses():
                stack.enter_context(loss.avoiding_zero_denominators())
            yield

    def scorer(self, prefix: str) -> Scorer:
        # End-of-utterance models report metrics of their own. By name, since NeMo 2.7 has no such class.
        if any(base.__name__ == "ASREOUModelMixin" for base in type(self.model).__mro__):
            raise unknown_family(self.model)
        if reason := self.why_loss_is_unknown():
            raise refusal(reason)
        return TranscribingScorer(self, prefix)

    def rescaled(self, means: dict[str, Tensor], scales: dict[str, Tensor | float]) -> dict[str, Tensor]:
        """The reported losses, from their `means` over utterances and the factor that each loss term needs."""
        return {name: mean * scales["loss"] for name, mean in means.items()}


class TranscribingScorer(RecognitionScorer):
    """Steps report every loss as a mean over utterances; those that divide by tokens are rescaled at the end.

    Weighting a step's mean over tokens instead would fail on a batch of empty transcripts, whose mean is infinite.
    """

    family: TranscribingFamily

    def prepare(self, undo: ExitStack) -> None:
        super().prepare(undo)
        for loss, term in zip(self.family.losses(), self.terms, strict=True):
            if term.denominator is not Denominator.UTTERANCES:
                undo.enter_context(loss.averaging_utterances())

    def add(self, totals: Totals, output: Mapping[str, Any], batch: Any) -> None:
        if f"{self.prefix}_loss" in output:  # A transducer may be told to skip its loss.
            self.take_counts()
        utterances = self.family.utterances(batch)
        totals.add(_TOKENS, Batch.of(batch).token_lengths.sum())
        self._add_output(totals, output, utterances, loss_weight=utterances)

    def _losses(self, totals: Totals) -> dict[str, Tensor]:
        per_token = totals.sums[UTTERANCES] / totals.sums[_TOKENS]
        scales = {term.name: per_token if term.denominator is Denominator.OWN_COUNT else 1.0 for term in self.terms}
        return self.family.rescaled(
            {name: totals.mean(name) for name in totals.sums if LOSS_NAME.fullmatch(name)}, scales
        )
