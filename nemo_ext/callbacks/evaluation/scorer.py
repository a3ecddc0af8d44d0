"""What `ExactEvaluation` needs to know about a family of models."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from nemo_ext.callbacks.evaluation.refusal import refusal
from nemo_ext.data.totals import Totals

UTTERANCES = "utterances"


class Scorer(ABC):
    """Adds up a model's step outputs, and makes from the sums the output of one step over the whole set.

    The model's own end-of-epoch code then logs that one output, so names and prefixes stay NeMo's.

    Args:
        prefix: `val` or `test`.
    """

    def __init__(self, model: Any, prefix: str) -> None:
        self.model, self.prefix = model, prefix

    @abstractmethod
    def prepare(self, undo: ExitStack) -> None:
        """Ready the model for one evaluation, until `undo` closes."""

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
