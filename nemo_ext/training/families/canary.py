"""Canary and other attention models, whose loss is a mean over the labels that its mask keeps."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from nemo.collections.asr.models import EncDecMultiTaskModel
from nemo.collections.common.losses import SmoothedCrossEntropyLoss
from torch import Tensor

from nemo_ext.training.families.base import Denominator, Family, LossListener, LossTerm
from nemo_ext.training.families.scorer import AsrScorer, Scorer, Totals, unsupported


class CanaryFamily(Family):
    @staticmethod
    def matches(model: object) -> bool:
        return isinstance(model, EncDecMultiTaskModel)

    def utterances(self, batch: Any) -> int:
        return len(batch.transcript_lens)

    def unsupported_loss_reason(self) -> str | None:
        loss = self.model.loss
        if isinstance(loss, SmoothedCrossEntropyLoss) and not loss._predict_last_k and loss._per_token_reduction:
            return None
        return f"the loss of {type(self.model).__name__} is not a SmoothedCrossEntropyLoss averaged over all labels"

    def loss_terms(self) -> list[LossTerm]:
        return [LossTerm("loss", Denominator.ELEMENTS)]

    def hook_losses(self, listener: LossListener) -> AbstractContextManager[object]:
        def report(module: Any, args: Any, kwargs: dict[str, Tensor], loss: Tensor) -> None:
            mask = kwargs.get("output_mask")
            listener("loss", loss, (kwargs["labels"] != self.model.tokenizer.pad_id if mask is None else mask).sum())

        return self.model.loss.register_forward_hook(report, with_kwargs=True)

    def scorer(self, prefix: str) -> Scorer:
        if reason := self.unsupported_loss_reason():
            raise unsupported(reason)
        return CanaryScorer(self, prefix)


class CanaryScorer(AsrScorer):
    def add(self, totals: Totals, output: Mapping[str, Any], batch: Any) -> None:
        self._add_output(totals, output, self.family.utterances(batch), loss_weight=int(self.pop_counts()["loss"]))

    def _losses(self, totals: Totals) -> dict[str, Tensor]:
        return {"loss": totals.mean("loss")}
