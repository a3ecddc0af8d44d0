"""RNN-T and TDT models."""

from contextlib import AbstractContextManager, nullcontext

from nemo.collections.asr.models import EncDecRNNTModel
from torch import Tensor

from nemo_ext.attributes import overridden
from nemo_ext.training.families.base import LossListener
from nemo_ext.training.families.transcribing import PER_UTTERANCE, ReducedLoss, TranscribingFamily, joined


class TransducerLoss(ReducedLoss):
    """Watched at `reduce`, which a joint calls once for the whole batch however it computed the rows' losses."""

    @property
    def reduction(self) -> str | None:
        return getattr(self.module, "reduction", None)

    @property
    def may_divide_by_zero(self) -> bool:
        # Unlike torch's CTC loss, `mean` divides an empty transcript's loss by 0.
        return super().may_divide_by_zero or (self.reduction == "mean" and hasattr(self.module, "reduce"))

    def watching(self, listener: LossListener) -> AbstractContextManager[object]:
        if (reduce := getattr(self.module, "reduce", None)) is None:
            return nullcontext()

        def reporting(losses: Tensor | list[Tensor], target_lengths: Tensor | list[Tensor]) -> Tensor:
            loss = reduce(losses, target_lengths)
            listener(self.name, loss, joined(target_lengths).sum())
            return loss

        return overridden(self.module, "reduce", reporting)

    def averaging_utterances(self) -> AbstractContextManager[object]:
        return overridden(self.module, "reduction", PER_UTTERANCE)


class TransducerFamily(TranscribingFamily):
    @staticmethod
    def serves(model: object) -> bool:
        return isinstance(model, EncDecRNNTModel)

    def losses(self) -> list[ReducedLoss]:
        return [TransducerLoss("loss", self.model.loss)]
