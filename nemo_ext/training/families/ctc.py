"""CTC models."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from nemo.collections.asr.losses import CTCLoss
from nemo.collections.asr.models import EncDecCTCModel
from torch import Tensor

from nemo_ext.attributes import overridden
from nemo_ext.training.families.base import LossListener
from nemo_ext.training.families.transcribing import PER_UTTERANCE, ReducedLoss, TranscribingFamily


class CtcLoss(ReducedLoss):
    @property
    def reduction(self) -> str | None:
        return getattr(self.module, "config_reduction" if isinstance(self.module, CTCLoss) else "reduction", None)

    def watching(self, listener: LossListener) -> AbstractContextManager[object]:
        def report(module: Any, args: Any, kwargs: dict[str, Tensor], loss: Tensor) -> None:
            listener(self.name, loss, kwargs["target_lengths"].sum())

        return self.module.register_forward_hook(report, with_kwargs=True)

    @contextmanager
    def averaging_utterances(self) -> Iterator[None]:
        with (
            overridden(self.module, "config_reduction", PER_UTTERANCE),
            overridden(self.module, "reduction", "none" if isinstance(self.module, CTCLoss) else PER_UTTERANCE),
            overridden(self.module, "_apply_reduction", True),
        ):
            yield


class CtcFamily(TranscribingFamily):
    @staticmethod
    def serves(model: object) -> bool:
        return isinstance(model, EncDecCTCModel)

    def losses(self) -> list[ReducedLoss]:
        return [CtcLoss("loss", self.model.loss)]
