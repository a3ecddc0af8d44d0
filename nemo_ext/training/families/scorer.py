"""Adding up a model's evaluation steps into metrics of the whole set."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from nemo.collections.asr.metrics import BLEU, WER
from torch import Tensor

from nemo_ext.attributes import overridden
from nemo_ext.errors import InputError
from nemo_ext.training.families.base import Family
from nemo_ext.training.loader_callback import unsupported_run

UTTERANCES = "utterances"


class Totals:
    """Named float64 sums, each with the sum of its weights. Their means do not depend on batching or sharding."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.weights: dict[str, float] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.sums

    def add(self, name: str, value: Tensor | float, weight: float = 1.0) -> None:
        """Add `value`, which is a mean over `weight` items or, with no weight, a plain count."""
        value = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
        self._add_sum(name, value * weight, weight)

    def mean(self, name: str) -> Tensor:
        return self.sums[name] / self.weights[name]

    @classmethod
    def merged(cls, parts: Iterable["Totals"]) -> "Totals":
        """The sum of `parts`, which need not have the same names."""
        whole = cls()
        for part in parts:
            for name, value in part.sums.items():
                whole._add_sum(name, value, part.weights[name])
        return whole

    def _add_sum(self, name: str, value: Tensor, weight: float) -> None:
        self.sums[name] = self.sums[name] + value if name in self else value
        self.weights[name] = self.weights.get(name, 0.0) + weight


class Scorer(ABC):
    """Adds up a model's step outputs, and turns the sums into the output that one step over the whole set would give.

    The model's own end-of-epoch code then logs that one output, so names and prefixes stay NeMo's.

    Args:
        prefix: `val` or `test`.
    """

    def __init__(self, family: Family, prefix: str) -> None:
        self.family, self.model, self.prefix = family, family.model, prefix
        self.terms = family.loss_terms()
        self._counts: dict[str, Tensor] = {}

    def prepare(self, undo: ExitStack) -> None:
        """Hook the model for one evaluation. Closing `undo` restores it."""
        undo.enter_context(self.family.hook_losses(lambda name, _, count: self._counts.update({name: count})))

    def pop_counts(self) -> dict[str, Tensor]:
        """The tokens, frames or labels in each loss term of the step that has just run."""
        counts, self._counts = self._counts, {}
        if reason := self.family.missing_term_reason(self.terms, set(counts)):
            raise unsupported(reason)
        return counts

    @abstractmethod
    def add(self, totals: Totals, output: Mapping[str, Any], batch: Any) -> None:
        """Add the step that has just run to `totals`."""

    @abstractmethod
    def whole_set_output(self, totals: Totals) -> dict[str, Any]: ...

    def for_logging(self, value: Tensor) -> Tensor:
        """Lightning averages the ranks' equal values. That is exact for a float32 value that is held in float64."""
        return value.to(torch.float32).to(self.model.device, torch.float64)

    def unknown_output(self, name: str) -> Exception:
        return unsupported(
            f"{type(self.model).__name__} reports `{name}`, and it cannot tell how that adds up over batches"
        )


def unsupported(reason: str) -> InputError:
    return unsupported_run("ExactEvaluation", reason)


def unknown_family(model: object) -> InputError:
    known = "CTC, transducer, hybrid, Canary and EasyMagpieTTS models"
    return unsupported(f"it knows the metrics of {known}, but not of {type(model).__name__}")


# Names of step outputs, after `val_` or `test_`.
LOSS_NAME = re.compile(r"(final_|rnnt_|ctc_)?loss|inter_ctc_loss_l\d+")
_COUNT = re.compile(r"(inter_)?wer_(num|denom)(_ctc|_l\d+)?|bleu_(num|denom|pred_len|target_len)")
_RATIO_OF_COUNTS = re.compile(r"(inter_)?wer(_ctc|_l\d+)?|bleu")


class AsrScorer(Scorer):
    """Adds up the error rates and BLEU that every ASR model reports. A subclass supplies the losses."""

    def prepare(self, undo: ExitStack) -> None:
        super().prepare(undo)
        # Stop the metrics from synchronising. We need each rank's own counts, and a fused joint would synchronise
        # once for each sub-batch, of which the ranks may have different numbers.
        for module in self.model.modules():
            if isinstance(module, (WER, BLEU)):
                undo.enter_context(overridden(module, "distributed_available_fn", lambda: False))

    def whole_set_output(self, totals: Totals) -> dict[str, Any]:
        output = {name: self.for_logging(value) for name, value in self._losses(totals).items()}
        for name, count in totals.sums.items():
            if name.startswith("bleu_"):
                output[name] = count.to(self.model.device, torch.float32)
            elif "wer_num" in name:  # NeMo logs `wer_num / wer_denom`, so give it the rate and 1.
                words = name.replace("wer_num", "wer_denom")
                output[name] = self.for_logging(count / totals.sums[words])
                output[words] = torch.ones_like(output[name])
        return {f"{self.prefix}_{name}": value for name, value in output.items()}

    def _add_output(self, totals: Totals, output: Mapping[str, Any], utterances: int, loss_weight: float) -> None:
        totals.add(UTTERANCES, utterances)
        for key, value in output.items():
            name = key.removeprefix(f"{self.prefix}_")
            if LOSS_NAME.fullmatch(name):
                totals.add(name, value, loss_weight)
            elif _COUNT.fullmatch(name):
                totals.add(name, value)
            elif not _RATIO_OF_COUNTS.fullmatch(name):
                raise self.unknown_output(key)

    @abstractmethod
    def _losses(self, totals: Totals) -> dict[str, Tensor]: ...
