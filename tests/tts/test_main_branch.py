"""Our code on a NeMo whose EasyMagpieTTS has a multi-turn of its own. These run only where such a NeMo is installed."""

import pytest
import torch
from nemo.collections.tts.models.easy_magpietts_inference import EasyMagpieTTSInferenceModel

from nemo_ext import Accelerate, ExactEvaluation, OffloadAuxiliaryModels
from nemo_ext import OffloadedEasyMagpieTTSModel as Ours
from nemo_ext.cli.convert.emtts import to_stock
from nemo_ext.errors import InputError
from tests.releases.scenes import dialogue_batch
from tests.releases.test_v1 import EXPECTED, FILES
from tests.support import single_turn_emtts
from tests.support.logs import nemo_log
from tests.support.simulated_device_or_cuda import on_second_device
from tests.support.tiny_emtts import MULTI_TURN, Stock, build_model, loader, make_batch, make_trainer
from tests.support.tiny_emtts_on_device import Witness, trainer_on
from tests.switch.jobs import the_variable_for_tts
from tests.tts.test_under_the_switch import train

pytestmark = pytest.mark.skipif(not hasattr(Stock, "streaming_prefill"), reason="needs NeMo's main branch")


def test_a_released_multi_turn_model_keeps_its_loss_and_can_be_saved_again(monkeypatch, tmp_path):
    monkeypatch.chdir(FILES)  # where its codec is
    released = Ours.restore_from("multi_turn.nemo").eval()
    released.save_to(str(tmp_path / "saved.nemo"))
    for model in (released, Ours.restore_from(str(tmp_path / "saved.nemo")).eval()):
        assert model.training_step(dialogue_batch(), 0).item() == pytest.approx(EXPECTED["multi_turn_loss"], rel=1e-5)
    with pytest.raises(InputError, match="cannot reproduce use_multiturn_dataset"):
        to_stock(dict(released.cfg))


def test_weights_of_nemos_own_multi_turn_are_told_apart():
    with pytest.raises(InputError, match="one more text token"):
        build_model(Ours, **MULTI_TURN).load_state_dict(build_model(Stock, **MULTI_TURN).state_dict())


def test_the_callback_warns_before_nemos_reader_gets_conversations(tmp_path):
    trainer = make_trainer(tmp_path, callbacks=[OffloadAuxiliaryModels()])
    with nemo_log() as lines:
        trainer.validate(build_model(Stock, **MULTI_TURN), loader([make_batch()]), verbose=False)
    assert any("takes a cut without `task` for plain TTS" in line for line in lines)


def test_training_under_the_switch_keeps_stocks_steps_and_says_why(tmp_path):
    (expected, _), (losses, log) = train(tmp_path), train(tmp_path, Accelerate())
    assert "this NeMo passes text_pad_id" in log
    assert len(losses) >= 3 and losses == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_generation_under_the_switch_keeps_stocks_steps_however_coarse_the_comparison(dtype):
    model = build_model(EasyMagpieTTSInferenceModel, generated_steps=0, **MULTI_TURN).eval()
    model.decoder.to(dtype)
    batch = make_batch()
    batch["text"][:, 1:3] = model.tokenizer.pad  # NeMo's multi-turn model feeds zeros for these.

    def codes():
        with torch.autocast("cpu", enabled=dtype != torch.float32):
            return model.infer_batch(batch, max_decoder_steps=6, temperature=0.0).predicted_codes

    expected = codes()
    with the_variable_for_tts(), nemo_log() as lines:
        assert codes().equal(expected)
    assert any("stock's step also updates turn_text_tokens_seen" in line for line in lines)


def test_exact_losses_count_the_steps_that_nemos_own_mask_keeps(tmp_path):
    model = single_turn_emtts.build_model(mask_user_on_loss=True)
    rows = single_turn_emtts.make_batch(model)
    short, long = (rows | {"agent_mask": (torch.arange(9) < steps).expand(3, -1)} for steps in (1, 7))
    whole = {key: torch.cat([each, long[key]]) for key, each in short.items() if torch.is_tensor(each)}

    def losses(batches, *callbacks):
        return make_trainer(tmp_path, callbacks=list(callbacks)).validate(model, loader(batches), verbose=False)[0]

    expected, exact = losses([whole]), losses([short, long], ExactEvaluation())
    assert "val/phoneme_loss" in expected
    assert {name: exact[name] for name in expected} == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
@on_second_device
def test_the_silence_that_nemo_encodes_before_training_lands_on_the_device(device, tmp_path):
    class Watched(Witness):
        def on_train_start(self, trainer, model):
            self.silence_was_on = model.codec_sil_codes.device

    trainer = trainer_on(device, tmp_path, callbacks=[witness := Watched(), OffloadAuxiliaryModels()])
    trainer.fit(build_model(), loader([make_batch()]))
    assert (witness.silence_was_on, witness.training) == (device, [set()])
