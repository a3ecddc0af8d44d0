"""Transducers with a CTC head beside the joint."""

from nemo.collections.asr.models import EncDecHybridRNNTCTCModel
from torch import Tensor

from nemo_ext.training.families.ctc import CtcLoss
from nemo_ext.training.families.transcribing import ReducedLoss
from nemo_ext.training.families.transducer import TransducerFamily


class HybridFamily(TransducerFamily):
    @staticmethod
    def serves(model: object) -> bool:
        return isinstance(model, EncDecHybridRNNTCTCModel)

    def losses(self) -> list[ReducedLoss]:
        return [*super().losses(), CtcLoss("ctc_loss", self.model.ctc_loss, is_optional=not self.model.ctc_loss_weight)]

    def rescaled(self, means: dict[str, Tensor], scales: dict[str, Tensor | float]) -> dict[str, Tensor]:
        """The total is a transducer part plus CTC parts, and the two kinds may divide by different things."""
        if "rnnt_loss" not in means:
            return super().rescaled(means, scales)
        transducer_part = means["rnnt_loss"] * (1 - self.model.ctc_loss_weight)
        if self.model.is_interctc_enabled():
            transducer_part = transducer_part * self.model.get_interctc_param("main_loss_weight")
        rescaled = {name: mean * scales["ctc_loss"] for name, mean in means.items()}
        for name in {"loss", "final_loss"} & set(means):  # NeMo reports the total under both names.
            rescaled[name] = rescaled[name] + transducer_part * (scales["loss"] - scales["ctc_loss"])
        return {**rescaled, "rnnt_loss": means["rnnt_loss"] * scales["loss"]}
