"""CTC, transducer and hybrid models: batches of audio and tokens, and losses with NeMo's reductions."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from nemo.collections.asr.losses import CTCLoss
from nemo.collections.asr.models import EncDecCTCModel, EncDecHybridRNNTCTCModel, EncDecRNNTModel
from torch import Tensor

from nemo_ext.attributes import overridden
from nemo_ext.training.families.base import Denominator, Family, LossListener, LossTerm
from nemo_ext.training.families.scorer import (
    LOSS_NAME,
    UTTERANCES,
    AsrScorer,
    Scorer,
    Totals,
    unknown_family,
    unsupported,
)

PER_UTTERANCE, PER_TOKEN = "mean_batch", "mean_volume"
_DENOMINATORS = {
    PER_UTTERANCE: Denominator.UTTERANCES,
    "mean": Denominator.UTTERANCES,
    PER_TOKEN: Denominator.ELEMENTS,
    "sum": Denominator.NONE,
}
_TOKENS = "tokens"


class _Batch(NamedTuple):
    audio: Tensor
    audio_lengths: Tensor
    tokens: Tensor
    token_lengths: Tensor

    @classmethod
    def of(cls, batch: Any) -> "_Batch":
        """Takes the first four items by index, as DALI's batches need. Sample ids or prompts may follow them."""
        return cls(*(batch[index] for index in range(len(cls._fields))))


class LossModule(ABC):
    """An adapter for the loss module that a model keeps in its attribute `name`."""

    def __init__(self, name: str, module: Any, *, is_optional: bool = False) -> None:
        self.name, self.module, self.is_optional = name, module, is_optional

    @property
    @abstractmethod
    def reduction(self) -> str | None: ...

    @abstractmethod
    def hook(self, listener: LossListener) -> AbstractContextManager[object]: ...

    @abstractmethod
    def use_mean_batch(self) -> AbstractContextManager[object]:
        """In the block, the module gives the mean over utterances, whatever its own reduction."""

    @property
    def may_divide_by_zero(self) -> bool:
        return self.reduction == PER_TOKEN and hasattr(self.module, "reduce")

    def clamp_denominators(self) -> AbstractContextManager[object]:
        if not self.may_divide_by_zero:
            return nullcontext()
        reduce = self.module.reduce

        def clamped_reduce(losses: Tensor | list[Tensor], target_lengths: Tensor | list[Tensor]) -> Tensor:
            lengths = _concat(target_lengths)
            # `mean_volume` divides by the sum of the lengths, and `mean` divides each loss by its own length.
            divisors = lengths.sum() if self.reduction == PER_TOKEN else lengths
            return reduce(_concat(losses), divisors.clamp(min=1))

        return overridden(self.module, "reduce", clamped_reduce)


def _concat(rows: Tensor | list[Tensor]) -> Tensor:
    """A fused joint gives `reduce` a tensor for each sub-batch."""
    return torch.cat(rows) if isinstance(rows, list) else rows


class CtcOrTransducerFamily(Family):
    @abstractmethod
    def losses(self) -> list[LossModule]: ...

    def utterances(self, batch: Any) -> int:
        return len(_Batch.of(batch).token_lengths)

    def unsupported_loss_reason(self) -> str | None:
        for loss in self.losses():
            if loss.reduction not in _DENOMINATORS:
                return f"its `{loss.name}` has reduction {loss.reduction!r}, not mean_batch, mean_volume, mean or sum"
        return None

    def loss_terms(self) -> list[LossTerm]:
        return [LossTerm(loss.name, _DENOMINATORS[str(loss.reduction)], loss.is_optional) for loss in self.losses()]

    @contextmanager
    def hook_losses(self, listener: LossListener) -> Iterator[None]:
        with ExitStack() as stack:
            for loss in self.losses():
                stack.enter_context(loss.hook(listener))
            yield

    def may_divide_by_zero(self) -> bool:
        return self.unsupported_loss_reason() is None and any(loss.may_divide_by_zero for loss in self.losses())

    @contextmanager
    def clamp_denominators(self) -> Iterator[None]:
        with ExitStack() as stack:
            for loss in self.losses():
                stack.enter_context(loss.clamp_denominators())
            yield

    def scorer(self, prefix: str) -> Scorer:
        # End-of-utterance models report metrics of their own. By name, since NeMo 2.7 has no such class.
        if any(base.__name__ == "ASREOUModelMixin" for base in type(self.model).__mro__):
            raise unknown_family(self.model)
        if reason := self.unsupported_loss_reason():
            raise unsupported(reason)
        return CtcOrTransducerScorer(self, prefix)

    def rescale(self, means: dict[str, Tensor], scales: dict[str, Tensor | float]) -> dict[str, Tensor]:
        """The reported losses, from their `means` over utterances and the factor that each loss term needs."""
        return {name: mean * scales["loss"] for name, mean in means.items()}


class CtcOrTransducerScorer(AsrScorer):
    """Steps report every loss as a mean over utterances; those that divide by tokens are rescaled at the end.

    Weighting a step's mean over tokens instead would fail on a batch of empty transcripts, whose mean is infinite.
    """

    family: CtcOrTransducerFamily

    def prepare(self, undo: ExitStack) -> None:
        super().prepare(undo)
        for loss, term in zip(self.family.losses(), self.terms, strict=True):
            if term.denominator is not Denominator.UTTERANCES:
                undo.enter_context(loss.use_mean_batch())

    def add(self, totals: Totals, output: Mapping[str, Any], batch: Any) -> None:
        if f"{self.prefix}_loss" in output:  # A transducer may be told to skip its loss.
            self.pop_counts()
        utterances = self.family.utterances(batch)
        totals.add(_TOKENS, _Batch.of(batch).token_lengths.sum())
        self._add_output(totals, output, utterances, loss_weight=utterances)

    def _losses(self, totals: Totals) -> dict[str, Tensor]:
        per_token = totals.sums[UTTERANCES] / totals.sums[_TOKENS]
        scales = {term.name: per_token if term.denominator is Denominator.ELEMENTS else 1.0 for term in self.terms}
        return self.family.rescale(
            {name: totals.mean(name) for name in totals.sums if LOSS_NAME.fullmatch(name)}, scales
        )


class CtcLoss(LossModule):
    @property
    def reduction(self) -> str | None:
        return getattr(self.module, "config_reduction" if isinstance(self.module, CTCLoss) else "reduction", None)

    def hook(self, listener: LossListener) -> AbstractContextManager[object]:
        def report(module: Any, args: Any, kwargs: dict[str, Tensor], loss: Tensor) -> None:
            listener(self.name, loss, kwargs["target_lengths"].sum())

        return self.module.register_forward_hook(report, with_kwargs=True)

    @contextmanager
    def use_mean_batch(self) -> Iterator[None]:
        with (
            overridden(self.module, "config_reduction", PER_UTTERANCE),
            overridden(self.module, "reduction", "none" if isinstance(self.module, CTCLoss) else PER_UTTERANCE),
            overridden(self.module, "_apply_reduction", True),
        ):
            yield


class CtcFamily(CtcOrTransducerFamily):
    @staticmethod
    def matches(model: object) -> bool:
        return isinstance(model, EncDecCTCModel)

    def losses(self) -> list[LossModule]:
        return [CtcLoss("loss", self.model.loss)]


class TransducerLoss(LossModule):
    """Hooked at `reduce`, which a joint calls once for the whole batch however it computed the rows' losses."""

    @property
    def reduction(self) -> str | None:
        return getattr(self.module, "reduction", None)

    @property
    def may_divide_by_zero(self) -> bool:
        # Unlike torch's CTC loss, `mean` divides an empty transcript's loss by 0.
        return super().may_divide_by_zero or (self.reduction == "mean" and hasattr(self.module, "reduce"))

    def hook(self, listener: LossListener) -> AbstractContextManager[object]:
        if (reduce := getattr(self.module, "reduce", None)) is None:
            return nullcontext()

        def reporting(losses: Tensor | list[Tensor], target_lengths: Tensor | list[Tensor]) -> Tensor:
            loss = reduce(losses, target_lengths)
            listener(self.name, loss, _concat(target_lengths).sum())
            return loss

        return overridden(self.module, "reduce", reporting)

    def use_mean_batch(self) -> AbstractContextManager[object]:
        return overridden(self.module, "reduction", PER_UTTERANCE)


class TransducerFamily(CtcOrTransducerFamily):
    @staticmethod
    def matches(model: object) -> bool:
        return isinstance(model, EncDecRNNTModel)

    def losses(self) -> list[LossModule]:
        return [TransducerLoss("loss", self.model.loss)]


class HybridFamily(TransducerFamily):
    @staticmethod
    def matches(model: object) -> bool:
        return isinstance(model, EncDecHybridRNNTCTCModel)

    def losses(self) -> list[LossModule]:
        return [*super().losses(), CtcLoss("ctc_loss", self.model.ctc_loss, is_optional=not self.model.ctc_loss_weight)]

    def rescale(self, means: dict[str, Tensor], scales: dict[str, Tensor | float]) -> dict[str, Tensor]:
        """The total is a transducer part plus CTC parts, and the two kinds may divide by different things."""
        if "rnnt_loss" not in means:
            return super().rescale(means, scales)
        transducer_part = means["rnnt_loss"] * (1 - self.model.ctc_loss_weight)
        if self.model.is_interctc_enabled():
            transducer_part = transducer_part * self.model.get_interctc_param("main_loss_weight")
        losses = {name: mean * scales["ctc_loss"] for name, mean in means.items()}
        for name in {"loss", "final_loss"} & set(means):  # NeMo reports the total under both names.
            losses[name] = losses[name] + transducer_part * (scales["loss"] - scales["ctc_loss"])
        return {**losses, "rnnt_loss": means["rnnt_loss"] * scales["loss"]}
