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
    """What a loss divides its sum by. It decides how much one batch weighs in the mean over several."""

    UTTERANCES = enum.auto()
    ELEMENTS = enum.auto()  # tokens, frames or labels
    NONE = enum.auto()


@dataclass(frozen=True)
class LossTerm:
    """One part of a model's loss. A step may leave it out only if it `is_optional`."""

    name: str
    denominator: Denominator
    is_optional: bool = False


# Called with a term's name, its value, and the number of tokens, frames or labels in it.
LossListener = Callable[[str, Tensor, Tensor], None]


class Family(ABC):
    """An adapter that describes one model's batches, losses and metrics."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @staticmethod
    @abstractmethod
    def matches(model: object) -> bool: ...

    @abstractmethod
    def utterances(self, batch: Any) -> int:
        """How many utterances `batch` holds."""

    @abstractmethod
    def unsupported_loss_reason(self) -> str | None:
        """Why `loss_terms` cannot describe this model's loss, or None."""

    @abstractmethod
    def loss_terms(self) -> list[LossTerm]:
        """The parts of the loss. The list must be the same on every rank, and at every step."""

    @abstractmethod
    def hook_losses(self, listener: LossListener) -> AbstractContextManager[object]:
        """In the block, each term reports to `listener` whenever it is computed."""

    @abstractmethod
    def scorer(self, prefix: str) -> "Scorer":
        """A scorer for the stage `val` or `test`. Raises if its metrics cannot be made exact."""

    def may_divide_by_zero(self) -> bool:
        """Whether a batch with no tokens makes one of the loss terms infinite."""
        return False

    def clamp_denominators(self) -> AbstractContextManager[object]:
        """In the block, a term divides by 1 where it would divide by 0. Enter it before `hook_losses`."""
        return nullcontext()

    def missing_term_reason(self, terms: list[LossTerm], reported: set[str]) -> str | None:
        """Why a step cannot be weighted, if it left out a term whose denominator we need; otherwise None."""
        for term in terms:
            if term.denominator is not Denominator.UTTERANCES and not term.is_optional and term.name not in reported:
                return (
                    f"a step of {type(self.model).__name__} did not go through its `{term.name}`, so it cannot tell "
                    "what that loss divides by"
                )
        return None
