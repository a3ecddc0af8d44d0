"""The lean training step and generation against stock's."""

import dataclasses
import functools
import json
import random

import lightning.pytorch as pl
import pytest
import soundfile
import torch
from nemo.collections.tts.modules.magpietts_inference.inference import (
    EasyMagpieInferenceConfig,
    EasyMagpieInferenceRunner,
)
from nemo.collections.tts.modules.magpietts_inference.utils import ModelLoadConfig, load_easy_magpie_model

from nemo_ext import OffloadedEasyMagpieTTSModel as Ours
from nemo_ext.attributes import overridden
from nemo_ext.cli.measuring.tally import count
from nemo_ext.cli.toys.single_turn import ragged_batch
from nemo_ext.errors import InputError
from nemo_ext.tts.lean import lean_steps, transformer, why_not_lean
from nemo_ext.tts.stock import EasyMagpieTTSInferenceModel
from tests.support import tiny_emtts
from tests.support.single_turn_emtts import build_model, make_batch
from tests.support.tiny_emtts import CONVERTER, MULTI_TURN, Stock
from tests.switch.jobs import the_variable_for_tts
from tests.tts.test_user_speech import conversation

pytestmark = [pytest.mark.xdist_group("lean_emtts"), pytest.mark.filterwarnings("ignore:You are trying to `self.log")]
OFTEN = {"cfg_unconditional_prob": 0.2, "dropout_text_input_prob": 0.2, "phoneme_corruption_batch_prob": 0.6}
VARIANTS = {
    "the recipe": OFTEN,
    "everything else": {
        **OFTEN,
        "training_modes": [
            {"text_input_mode": "streaming", "streaming_phonemes_delay": 2, "streaming_speech_delay": 3},
            {"text_input_mode": "full", "streaming_phonemes_delay": 1},
        ],
        "frame_stacking_factor": 1,
        "phoneme_stacking_factor": 2,
        "phoneme_corruption_type": "complete_channel",
        "phoneme_confidence_unk_threshold": 0.0025,
        "audio_embedding_dim": 16,
        "local_transformer_hidden_dim": 36,
        "disable_subword_embedding": True,
        "use_speaker_encoder": True,
        "train_shuffle_context_embedding_prob": 0.5,
    },
}
LOCAL = {"local_transformer_type": "autoregressive", "local_transformer_hidden_dim": 16}


@functools.cache
def stock_model(variant="the recipe"):
    model = build_model(**VARIANTS[variant])
    for part in (model.local_transformer, model.cas_encoder.encoder):  # As built, their layers add almost nothing.
        for weight in part.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
    return model


@functools.cache
def hasty_model(variant):
    """One whose rows and phonemes end soon, and at different steps."""
    model = stock_model.__wrapped__(variant).eval()
    model.local_transformer_out_projections[1].bias.data[model.audio_eos_id] += 2.5
    model.phoneme_final_proj.bias.data[model.phoneme_tokenizer.eos_token_id] += 1.5
    return model


def step_of(model, batch, seed=0):
    pl.seed_everything(seed, verbose=False)
    model.train().zero_grad()
    loss = model.training_step(batch, 0)
    loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {"loss": loss.detach(), "next draws": torch.tensor([random.random(), torch.rand(())]), **gradients}


def assert_within(actual, expected, share=1e-5):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name] - value).abs().max() <= share * value.abs().max(), name


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_loss_and_gradients_are_stocks_under_every_dropout_and_corruption(variant):
    model = stock_model(variant)
    batch = make_batch(model)
    for seed in range(12):
        expected = step_of(model, batch, seed)
        with lean_steps(model):
            assert_within(step_of(model, batch, seed), expected)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("options", [{}, {"frame_stacking_factor": 2, **CONVERTER}], ids=["plain", "stacked"])
def test_a_multi_turn_step_equals_the_one_on_stocks_methods(options, masked):
    lean, plain = (
        tiny_emtts.build_model(Ours, **MULTI_TURN, **LOCAL, **options, mask_user_on_loss=masked, lean_steps=wanted)
        for wanted in (True, False)
    )
    assert_within(step_of(lean, conversation(lean)), step_of(plain, conversation(plain)))


def test_the_local_transformer_sees_only_the_supervised_steps(monkeypatch):
    model, rows = tiny_emtts.build_model(Ours, **MULTI_TURN, **LOCAL, mask_user_on_loss=True), []
    step_of(model, conversation(model))  # The first step compares itself with stock's.
    run = transformer.CausalPass.__call__  # A hook would bring stock's step back.
    monkeypatch.setattr(transformer.CausalPass, "__call__", lambda *call: rows.append(len(call[1])) or run(*call))
    step_of(model, conversation(model))
    assert rows == [6 + 3 + 3 + 2 * 2]  # The agent's steps, the end of each turn, and the last two of each row.


def test_a_step_under_autocast_is_as_near_to_float32_as_stocks():
    model = stock_model()
    batch = make_batch(model)
    exact = step_of(model, batch)

    def error():
        with torch.autocast("cpu", torch.bfloat16):
            rounded = step_of(model, batch)
        return sum((rounded[name] - value).square().sum() for name, value in exact.items()).sqrt()

    stock = error()
    with lean_steps(model):
        assert 0 < error() < 1.5 * stock


@pytest.mark.slow
def test_a_step_syncs_twice_whatever_the_batch_size_and_once_more_to_corrupt_phonemes():
    model = stock_model()

    def syncs(rows, corruption=0.0):
        batch = make_batch(model, rows, frames=9)
        with overridden(model, "phoneme_corruption_batch_prob", corruption):
            pl.seed_everything(0, verbose=False)
            return count(lambda: model.train().training_step(batch, 0).backward()).host_syncs

    assert syncs(6) > syncs(2) > 50
    with lean_steps(model):
        assert (syncs(2), syncs(6), syncs(6, corruption=1.0)) == (2, 2, 3)
    with lean_steps(model := stock_model("everything else")):  # Its phonemes are stacked.
        assert syncs(2) == 2


def test_a_step_logs_stocks_values_and_leaves_lightning_no_number_to_copy_to_the_device():
    def logged(model):
        values = {}
        with overridden(model, "log", lambda name, value, **_: values.update({name: value})):
            pl.seed_everything(0, verbose=False)
            model.train().training_step(make_batch(model), 0)
        return values

    expected = logged(model := stock_model())
    with lean_steps(model):
        actual = logged(model)
    assert type(expected["train/batch_size"]) is int and all(map(torch.is_tensor, actual.values()))
    torch.testing.assert_close(
        actual, {key: torch.as_tensor(each) for key, each in expected.items()}, check_dtype=False
    )


def test_a_cached_conversations_step_syncs_twice():
    model = tiny_emtts.build_model(Ours, **MULTI_TURN, **LOCAL, mask_user_on_loss=True)
    batch = {key: value for key, value in conversation(model).items() if not key.startswith("user_audio")}
    batch["user_turn_codes"], batch["user_turn_codes_lens"] = torch.ones(1, 2, 4, dtype=torch.long), torch.tensor([4])
    batch["user_turn_codes_indices"] = torch.tensor([[1, 0, 4 * 320]])
    model.training_step(batch, 0)  # The first step compares itself with stock's.
    assert count(lambda: model.training_step(batch, 0).backward()).host_syncs == 2


def test_outside_a_training_step_process_batch_returns_what_stocks_does():
    model = stock_model().eval()
    batch = {key: value for key, value in make_batch(model).items() if key != "raw_texts"}
    expected = vars(model.process_batch(**batch, mode="val"))
    with lean_steps(model):
        actual = vars(model.process_batch(**batch, mode="val"))
    assert actual.pop("selected_training_mode") == expected.pop("selected_training_mode")
    torch.testing.assert_close(actual, expected, check_dtype=False)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.0, "use_cfg": True, "cfg_scale": 2.5},
        {"use_cfg": True, "cfg_scale": 2.5, "phoneme_sampling_method": "sample"},
        {"phoneme_input_type": "gt", "force_dropout_text": True},
        {"use_local_transformer_for_inference": False},
        {"use_teacher_forced": True, "use_cfg": True},
    ],
    ids=["greedy", "sampled", "given phonemes", "parallel", "forced"],
)
@pytest.mark.parametrize("variant", VARIANTS)
def test_generation_gives_stocks_codes_and_draws_as_many_random_numbers(variant, options):
    model = hasty_model(variant)
    batch = make_batch(model, frames=9)

    def generated():
        torch.manual_seed(0)
        output = model.infer_batch(batch, 7, **{"use_local_transformer_for_inference": True, **options})
        return {key: value for key, value in vars(output).items() if key != "rtf_metrics"}, torch.rand(1)

    expected = generated()
    with lean_steps(model):
        torch.testing.assert_close(generated(), expected, rtol=0, atol=0)


def test_what_nemos_inference_script_runs_writes_stocks_codes_under_the_switch(tmp_path, monkeypatch):
    trained = hasty_model("the recipe")
    trained.save_to(path := str(tmp_path / "model.nemo"))
    config = ModelLoadConfig(nemo_file=path, codecmodel_path=trained.cfg.codecmodel_path)
    model, _ = load_easy_magpie_model(config, "cpu")
    assert type(model) is EasyMagpieTTSInferenceModel
    soundfile.write(tmp_path / "voice.wav", 0.1 * torch.randn(16_000), 16_000)
    row = {"audio_filepath": "voice.wav", "duration": 1.0, "context_audio_filepath": "voice.wav", "ipa": "h@loU"}
    rows = [row | {"text": text, "context_audio_duration": 1.0} for text in ("hello", "hello there again")]
    (tmp_path / "rows.json").write_text("\n".join(map(json.dumps, rows)))
    meta = {"rows": {"manifest_path": str(tmp_path / "rows.json"), "audio_dir": str(tmp_path), "feature_dir": None}}
    options = EasyMagpieInferenceConfig(batch_size=2, use_cfg=True, use_local_transformer=True)
    options.model_inference_parameters.max_decoder_steps = 7
    runner = EasyMagpieInferenceRunner(model, options)
    monkeypatch.setattr(runner, "_batch_to_cuda", dict)

    def generated():
        pl.seed_everything(0, verbose=False)
        *_, files = runner.run_inference_on_dataset(runner.create_dataset(meta, 0.2, 0.2), str(tmp_path / "out"))
        return [torch.load(file) for file in files], model.do_tts("hello", max_steps=4)

    def syncs():
        batch, local = make_batch(model, frames=9), {"use_local_transformer_for_inference": True}
        return count(lambda: model.infer_batch(batch, 4, **local, use_inference_mode=False)).host_syncs

    expected, stocks_syncs = generated(), syncs()
    assert any(codes.numel() for codes in expected[0])
    with the_variable_for_tts():
        torch.testing.assert_close(generated(), expected, rtol=0, atol=0)
        assert syncs() < stocks_syncs / 2


def test_streaming_by_hand_leaves_stocks_state_after_every_step():
    model = stock_model("everything else").eval()
    batch = make_batch(model)

    def states():
        torch.manual_seed(0)
        context = {key: value for key, value in batch.items() if key.startswith("context")}
        state = model.streaming_init(**context, use_cfg=True, use_local_transformer=True)
        for tokens in (*batch["text"].unbind(dim=1), *[None] * 6):
            _, codes, phonemes = model.streaming_step(state, tokens)
            fields = (getattr(state, field.name) for field in dataclasses.fields(state))
            yield codes, phonemes, [value for value in fields if isinstance(value, torch.Tensor | int)]

    expected = list(states())
    with lean_steps(model):
        torch.testing.assert_close(list(states()), expected, check_dtype=False)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_generated_step_syncs_twice(variant):
    model = stock_model(variant).eval()
    batch = ragged_batch(model, 1, frames=9, context_frames=2)
    options = {"use_local_transformer_for_inference": True, "use_inference_mode": False, "temperature": 0.0}
    with lean_steps(model):
        short, long = (count(functools.partial(model.infer_batch, batch, steps, **options)) for steps in (2, 3))
    assert long.host_syncs - short.host_syncs == 2


def test_validation_encodes_each_recording_once(tmp_path):
    model, encoded = tiny_emtts.build_model(Ours, run_val_inference=True, **MULTI_TURN), []
    model._codec_model.audio_encoder.register_forward_hook(lambda *_: encoded.append(1))
    batch = tiny_emtts.with_user_turns(tiny_emtts.make_batch(raw=("audio", "context_audio")))
    tiny_emtts.make_trainer(tmp_path).validate(model, tiny_emtts.loader([batch]), verbose=False)
    assert len(encoded) == 3  # The targets, the contexts and the user's turns.


@pytest.mark.slow
def test_a_stock_model_fits_as_it_would_have_and_is_stock_afterwards(tmp_path):
    def fitted(model):
        pl.seed_everything(0, verbose=False)
        trainer = tiny_emtts.make_trainer(tmp_path, max_epochs=2)
        trainer.fit(model, *(tiny_emtts.loader([tiny_emtts.make_batch(seed)]) for seed in (0, 1)))
        return dict(trainer.callback_metrics), model.state_dict()

    options = {"run_val_inference": True, "optim": {"_target_": "torch.optim.SGD", "lr": 0.1}, **LOCAL}
    expected, model = fitted(tiny_emtts.build_model(**options)), tiny_emtts.build_model(**options)
    methods = {name: value for name, value in vars(model).items() if callable(value)}
    with lean_steps(model):
        torch.testing.assert_close(fitted(model), expected)
        model.save_to(str(tmp_path / "lean.nemo"))
    assert b"nemo_ext" not in (tmp_path / "lean.nemo").read_bytes()
    assert {name: value for name, value in vars(model).items() if callable(value)} == methods


def test_a_class_whose_methods_we_do_not_know_keeps_stocks_steps():
    class Theirs(Stock):
        pass

    class ReadsLogits(Ours):
        def compute_loss(self, logits, *args):
            self.shape = logits.shape[:2]
            return super().compute_loss(logits, *args)

    assert why_not_lean(stock_model()) is None
    assert "is not an EasyMagpieTTSModel" in why_not_lean(torch.nn.Identity())
    with pytest.raises(InputError, match="Theirs is a subclass"), lean_steps(tiny_emtts.build_model(Theirs)):
        pass
    model = tiny_emtts.build_model(ReadsLogits)
    step_of(model, tiny_emtts.make_batch())
    assert (why_not_lean(model), model.shape) == ("this ReadsLogits has its own compute_loss", (2, 13))
