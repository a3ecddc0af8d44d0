import pytest

from nemo_ext import Accelerate
from nemo_ext.errors import InputError
from nemo_ext.replacements import EMTTS_TARGET
from tests.support.logs import nemo_log
from tests.support.small_model import Losses
from tests.support.tiny_emtts import build_model, loader, make_batch, make_trainer
from tests.switch.jobs import turned_on


def train(folder, *callbacks, **options):
    trainer = make_trainer(folder, callbacks=[*callbacks, losses := Losses()], limit_val_batches=0)
    model = build_model(trainer=trainer, **options)
    with nemo_log() as lines:
        trainer.fit(model, loader([make_batch(seed) for seed in range(3)]))
    return losses.values, "\n".join(lines)


@pytest.mark.slow
def test_stocks_emtts_gets_the_lean_step_and_the_same_losses(tmp_path):
    (expected, _), (losses, log) = train(tmp_path), train(tmp_path, Accelerate())
    assert "tts_step" in turned_on(log) and "model.target" not in log
    assert len(losses) >= 3 and losses == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_model_target_that_the_script_ignores_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"Remove model\.target"):
        train(tmp_path, Accelerate(), target=EMTTS_TARGET)
