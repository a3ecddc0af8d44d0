"""Adding up a model's evaluation steps."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from nemo_ext.errors import InputError, cannot_serve
from nemo_ext.training.families.base import Family
from nemo_ext.training.totals import Totals

UTTERANCES = "utterances"


class Scorer(ABC):
    """Adds up a model's step outputs, and makes from the sums the output of one step over the whole set.

    The model's own end-of-epoch code then logs that one output, so names and prefixes stay NeMo's.

    Args:
        prefix: `val` or `test`.
    """

    def __init__(self, family: Family, prefix: str) -> None:
        self.family, self.model, self.prefix = family, family.model, prefix
        self.terms = family.loss_terms()
        self._counts: dict[str, Tensor] = {}

    def prepare(self, undo: ExitStack) -> None:
        """Ready the model for one evaluation, until `undo` closes."""
        undo.enter_context(self.family.watching_losses(lambda name, _, count: self._counts.update({name: count})))

    def take_counts(self) -> dict[str, Tensor]:
        """The own count of each loss term in the step that has just run."""
        counts, self._counts = self._counts, {}
        if reason := self.family.why_reports_are_missing(self.terms, set(counts)):
            raise refusal(reason)
        return counts

    @abstractmethod
    def add(self, totals: Totals, output: Mapping[str, Any], batch: Any) -> None:
        """Count the step that has just run."""

    @abstractmethod
    def whole_set_output(self, totals: Totals) -> dict[str, Any]: ...

    def loggable(self, value: Tensor) -> Tensor:
        """Float32 precision in a float64, so that Lightning's mean over identical ranks returns it bit for bit."""
        return value.to(torch.float32).to(self.model.device, torch.float64)

    def unknown(self, name: str) -> Exception:
        return refusal(
            f"{type(self.model).__name__} reports `{name}`, and it cannot tell how that adds up over batches"
        )


def refusal(reason: str) -> InputError:
    return cannot_serve("ExactEvaluation", reason)


def unknown_family(model: object) -> InputError:
    known = "CTC, transducer, hybrid, Canary and EMTTS models"
    return refusal(f"it knows the metrics of {known}, but not of {type(model).__name__}")
