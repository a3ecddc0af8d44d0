"""What bucketing and exact evaluation need to know about a family of models."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from nemo_ext.training.families.scorer import Scorer


class Denominator(enum.Enum):
    """What a loss divides its sum by, which is what a batch's share of a larger mean depends on."""

    UTTERANCES = enum.auto()
    OWN_COUNT = enum.auto()  # tokens, frames or labels
    NONE = enum.auto()


@dataclass(frozen=True)
class LossTerm:
    """One part of a model's loss. A step may leave it out only if it `is_optional`."""

    name: str
    denominator: Denominator
    is_optional: bool = False


# Told a term's name, its value, and its own count.
LossListener = Callable[[str, Tensor, Tensor], None]


class Family(ABC):
    """An adapter around one model."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @staticmethod
    @abstractmethod
    def serves(model: object) -> bool: ...

    @abstractmethod
    def utterances(self, batch: Any) -> int: ...

    @abstractmethod
    def why_loss_is_unknown(self) -> str | None:
        """Why `loss_terms` cannot describe this model's loss, if it cannot."""

    @abstractmethod
    def loss_terms(self) -> list[LossTerm]:
        """The same on every rank, and at every step."""

    @abstractmethod
    def watching_losses(self, listener: LossListener) -> AbstractContextManager[object]:
        """In the block, each term reports to `listener` whenever it is computed."""

    @abstractmethod
    def scorer(self, prefix: str) -> "Scorer":
        """Raise if the metrics of `val` or `test` cannot be made exact."""

    def may_divide_by_zero(self) -> bool:
        """Whether a batch with nothing to count makes a known loss term infinite."""
        return False

    def avoiding_zero_denominators(self) -> AbstractContextManager[object]:
        """In the block, a term divides by 1 where it would divide by 0. Enter it before `watching_losses`."""
        return nullcontext()

    def why_reports_are_missing(self, terms: list[LossTerm], reported: set[str]) -> str | None:
        """A term that does not divide by the utterances has to be corrected, and so has to be seen."""
        for term in terms:
            if term.denominator is not Denominator.UTTERANCES and not term.is_optional and term.name not in reported:
                return (
                    f"a step of {type(self.model).__name__} did not go through its `{term.name}`, so it cannot tell "
                    "what that loss divides by"
                )
        return None
