"""Our modules inside real NeMo models."""

import onnxruntime
import pytest
import torch
from nemo.collections.asr.models import ASRModel
from nemo.collections.asr.modules import SpectrogramAugmentation
from nemo.collections.asr.parts.utils.streaming_utils import CacheAwareStreamingAudioBuffer

from nemo_ext import FastFrontEnd, FastSpecAugment, FusedMelPreprocessor, SpecAugmentSchedule, accelerate
from nemo_ext.training.manifests.manifest import read_manifest
from tests.support.signals import speech
from tests.support.small_model import Losses, quiet_trainer, small_model


def log_probs(model):
    audio, lengths = speech()
    return model.eval()(input_signal=audio, input_signal_length=lengths)[0]


def test_twenty_losses_match_stocks_with_no_dither_and_one_seed(corpus):
    curves = []
    for fast in (False, True):
        trainer = quiet_trainer(losses := Losses(), max_steps=20)
        trainer.fit(small_model("model.preprocessor.dither=0", fast=fast, manifest=corpus, trainer=trainer))
        curves.append(losses.values)
    assert len(curves[0]) == 20 and curves[0][-1] < curves[0][0] / 2
    assert curves[1] == pytest.approx(curves[0], rel=0.01)


def test_transcribe_gives_stocks_text_and_restores_the_settings(corpus):
    files = [str(utterance.audio) for utterance in read_manifest(corpus)][:4]
    models = [small_model("model.preprocessor.pad_to=16", fast=fast) for fast in (False, True)]
    expected, actual = ([each.text for each in model.transcribe(files, verbose=False)] for model in models)
    assert actual == expected and all(expected)
    assert (models[1].preprocessor.featurizer.dither, models[1].preprocessor.featurizer.pad_to) == (1e-5, 16)


@pytest.mark.parametrize("online_normalization", [False, True])
def test_cache_aware_streaming_gets_stocks_chunks(online_normalization):
    streaming = ["+model.encoder.att_context_size=[12,3]", "+model.encoder.att_context_style=chunked_limited"]
    outputs = []
    for fast in (False, True):
        model = small_model(
            *streaming, "+model.encoder.causal_downsampling=true", "+model.encoder.conv_context_size=causal", fast=fast
        ).eval()
        buffer = CacheAwareStreamingAudioBuffer(model, online_normalization=online_normalization)
        buffer.append_audio(speech()[0][0].numpy())
        caches, steps = model.encoder.get_initial_cache_state(1), []
        for index, (chunk, length) in enumerate(buffer):
            drop = model.encoder.streaming_cfg.drop_extra_pre_encoded if index else 0
            encoded, _, *caches = model.encoder.cache_aware_stream_step(
                chunk, length, *caches, drop_extra_pre_encoded=drop
            )
            steps.append(encoded)
        outputs.append(torch.cat(steps, dim=2))
    assert isinstance(buffer.preprocessor, FusedMelPreprocessor) and len(steps) > 3
    torch.testing.assert_close(*outputs, atol=2e-3, rtol=0)


def test_a_changed_vocabulary_saves_and_restores(tmp_path):
    model = small_model()
    model.change_vocabulary([" ", "x", "y"])
    model.save_to(tmp_path / "model.nemo")
    restored = ASRModel.restore_from(tmp_path / "model.nemo")
    assert isinstance(restored.preprocessor, FusedMelPreprocessor)
    assert log_probs(restored).shape[2] == 4


def test_the_exported_front_end_and_model_chained_give_stocks_tokens(tmp_path):
    model = small_model()
    model.preprocessor.export(str(tmp_path / "front_end.onnx"))
    model.export(str(tmp_path / "model.onnx"))
    audio, lengths = speech()
    inputs = {"input_signal": audio.numpy(), "length": lengths.numpy()}
    features, frames = onnxruntime.InferenceSession(tmp_path / "front_end.onnx").run(None, inputs)
    (scores,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"audio_signal": features, "length": frames}
    )
    _, steps, tokens = small_model(fast=False).eval()(input_signal=audio, input_signal_length=lengths)
    for row, length in enumerate(steps):
        assert scores[row, :length].argmax(1).tolist() == tokens[row, :length].tolist()


def test_accelerate_keeps_buffers_and_mode_and_survives_saving(tmp_path):
    model = small_model(fast=False).eval()
    model.preprocessor.featurizer.window.copy_(torch.hamming_window(400))
    expected, keys = log_probs(model), list(model.state_dict())
    assert accelerate(model, backend="numba", spec_augment={"legacy_mode": True}) is model
    assert list(model.state_dict()) == keys
    assert not any(module.training for module in model.modules())
    assert model.preprocessor._cfg["window_stride"] == 0.01  # streaming reads it
    assert model.hparams.cfg.preprocessor._target_ == "nemo.collections.ext.FusedMelPreprocessor"
    model.save_to(tmp_path / "model.nemo")
    for each in (model, ASRModel.restore_from(tmp_path / "model.nemo")):
        assert each.preprocessor.featurizer.backend == "numba"
        assert each.spec_augmentation.sampler.settings.legacy_mode
        torch.testing.assert_close(log_probs(each), expected, atol=1e-3, rtol=0)


def test_accelerate_twice_changes_nothing():
    model = accelerate(small_model(fast=False))
    modules = (model.preprocessor, model.spec_augmentation)
    accelerate(model)
    assert (model.preprocessor, model.spec_augmentation) == modules


def test_accelerate_follows_a_module_that_a_script_swapped_in():
    model = small_model(fast=False)
    model.spec_augmentation = SpectrogramAugmentation(rect_masks=3, rect_time=7)
    settings = accelerate(model).spec_augmentation.sampler.settings
    assert (settings.freq_masks, settings.time_masks, settings.rect_masks, settings.rect_time) == (0, 0, 3, 7)
    assert model.cfg.spec_augment.rect_masks == 3


def test_accelerate_says_when_it_has_nothing_to_do():
    model = small_model("~model.spec_augment", "model.preprocessor._target_=nemo.collections.ext.FusedNormalizer")
    with pytest.raises(ValueError, match="nothing to accelerate"):
        accelerate(model)


def test_the_callback_accelerates_a_restored_model(corpus, tmp_path):
    small_model(fast=False, manifest=corpus).save_to(tmp_path / "stock.nemo")
    model, trainer = ASRModel.restore_from(tmp_path / "stock.nemo"), quiet_trainer(FastFrontEnd(), max_steps=1)
    model.set_trainer(trainer)
    model.setup_training_data(model.cfg.train_ds)
    trainer.fit(model)
    assert isinstance(model.preprocessor, FusedMelPreprocessor) and isinstance(model.spec_augmentation, FastSpecAugment)


def test_the_strength_schedule_continues_after_a_resume(corpus, tmp_path):
    strengths = []

    def train(steps, checkpoint=None):
        trainer = quiet_trainer(SpecAugmentSchedule([1, 5], [0, 1]), max_steps=steps)
        model = small_model(manifest=corpus, trainer=trainer)
        model.spec_augmentation.register_forward_pre_hook(lambda module, _: strengths.append(module.sampler.strength))
        trainer.fit(model, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")

    train(3)
    train(7, tmp_path / "last.ckpt")
    assert strengths == [0, 0, 0.25, 0.5, 0.75, 1, 1]


def test_the_strength_schedule_refuses_a_stock_module(corpus):
    trainer = quiet_trainer(SpecAugmentSchedule([0], [1]), max_steps=1)
    with pytest.raises(ValueError, match="found no FastSpecAugment"):
        trainer.fit(small_model(fast=False, manifest=corpus, trainer=trainer))


@pytest.mark.parametrize(("steps", "strengths"), [([], []), ([0, 1], [1]), ([5, 5], [0, 1]), ([0], [2]), (3, 1)])
def test_a_bad_schedule_is_refused(steps, strengths):
    with pytest.raises(ValueError, match=r"steps|strengths"):
        SpecAugmentSchedule(steps, strengths)
