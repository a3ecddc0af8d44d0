"""Which scorer serves which model."""

from typing import Any

from nemo.collections.asr.models import EncDecMultiTaskModel
from nemo.collections.asr.models.asr_eou_models import ASREOUModelMixin
from nemo.collections.common.losses import SmoothedCrossEntropyLoss

from nemo_ext.callbacks.evaluation.asr import AttentionScorer, CtcAndTransducerScorer
from nemo_ext.callbacks.evaluation.emtts import EmttsScorer
from nemo_ext.callbacks.evaluation.refusal import refusal
from nemo_ext.callbacks.evaluation.scorer import Scorer
from nemo_ext.callbacks.loaders import losses


def scorer_for(model: Any, prefix: str) -> Scorer:
    """Raise if the model's metrics cannot be made exact. `prefix` is `val` or `test`."""
    name = type(model).__name__
    if losses.is_ctc_or_transducer(model) and not isinstance(model, ASREOUModelMixin):
        if reason := losses.why_not_a_known_reduction(model):
            raise refusal(reason)
        return CtcAndTransducerScorer(model, prefix)
    if isinstance(model, EncDecMultiTaskModel):
        loss = model.loss
        if not isinstance(loss, SmoothedCrossEntropyLoss) or loss._predict_last_k or not loss._per_token_reduction:
            raise refusal(f"the loss of {name} is not a SmoothedCrossEntropyLoss averaged over all labels")
        return AttentionScorer(model, prefix)
    if losses.is_emtts(model):
        if prefix != "val":
            raise refusal(f"{name} reports metrics only in validation")
        return EmttsScorer(model, prefix)
    raise refusal(f"it knows the metrics of CTC, transducer, hybrid, Canary and EMTTS models, but not of {name}")
