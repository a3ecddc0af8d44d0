"""A loss that has to be rescaled, and that a step computes out of sight, is an error."""

import pytest

from nemo_ext import ExactEvaluation
from nemo_ext.errors import InputError
from nemo_ext.training.bucketing.loss_weights import StepWeights
from nemo_ext.training.families import family_of
from tests.support.tiny_asr import build_model, data, make_trainer


def model_that_bypasses_its_loss(corpus, trainer=None):
    model = build_model("ctc", trainer, ctc_reduction="mean_volume", validation_ds=data(corpus, 4))
    loss = model.loss
    loss._call_impl = loss.forward  # which skips the hooks
    return model


def test_exact_evaluation_refuses_it(corpus):
    trainer = make_trainer(1, [ExactEvaluation()])
    with pytest.raises(InputError, match="did not go through its `loss`"):
        trainer.validate(model_that_bypasses_its_loss(corpus, trainer))


def test_bucketing_refuses_it(corpus):
    model = model_that_bypasses_its_loss(corpus)
    audio, samples, tokens, counts = batch = next(iter(model.val_dataloader()))
    weights = StepWeights(family_of(model), batch)
    log_probs, frames, _ = model(input_signal=audio, input_signal_length=samples)
    loss = model.loss(log_probs=log_probs, targets=tokens, input_lengths=frames, target_lengths=counts)
    with pytest.raises(InputError, match="did not go through its `loss`"):
        weights.apply(loss)
