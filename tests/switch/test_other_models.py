"""Adapters, LoRA, local attention, Sortformer, other holders of a Conformer and heads of any kind, under the switch."""

import lightning.pytorch as pl
import pytest
import torch
from nemo.collections.asr.data.ssl_dataset import AudioNoiseBatch
from nemo.collections.asr.models import (
    ASRModel,
    EncDecClassificationModel,
    EncDecCTCModel,
    EncDecDenoiseMaskedTokenPredModel,
    EncDecSpeakerLabelModel,
    SortformerEncLabelModel,
)
from nemo.collections.asr.modules import ConformerEncoder
from nemo.core.classes.mixins import AccessMixin
from omegaconf import OmegaConf
from torch import nn

from tests.asr.encoder.pairs import SMALL, with_lora
from tests.support.small_model import Losses
from tests.support.tiny_asr import WIDTH, build_model, make_trainer
from tests.switch.jobs import (
    MASKS,
    as_if_built_by,
    batch_of,
    on_stock_and_switched,
    packed_passes,
    train_by_hand,
    turned_on,
)
from tests.switch.test_changes import ADAPTER, assert_same_training

MODULES = "nemo.collections.asr.modules."
ENCODER = {"_target_": MODULES + "conformer_encoder.ConformerEncoder", "n_layers": 2}
STRATEGY = "nemo.core.classes.mixins.adapter_mixin_strategies.ResidualAddAdapterStrategy"
ATTENTION_ADAPTER = {
    "_target_": "nemo.collections.asr.parts.submodules.adapters.multi_head_attention_adapter_module"
    ".RelPositionMultiHeadAttentionAdapter",
    "n_head": 2,
    "n_feat": WIDTH,
    "dropout_rate": 0.0,
}


@pytest.fixture(autouse=True)
def access_ends_with_the_test():
    yield
    AccessMixin.set_access_enabled(False)  # An adapter's penalty turns it on for the whole process.


def adapter(config):
    def add(model):
        model.replace_adapter_compatible_modules()
        model.add_adapter("encoder:extra", OmegaConf.create(config))

    return add


def lora(**options):
    return lambda model: with_lora(model.encoder, ["linear_q", "linear2"], **options)


def trained(prepare, steps=2, **encoder):
    def script():
        prepare(model := build_model("ctc", encoder=ENCODER | encoder))
        with packed_passes() as passes:
            return train_by_hand(model, steps), model.state_dict(), len(passes)

    return script


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [
        (adapter(ADAPTER), None),
        (lora(adapters=2), None),
        (lambda model: model.change_attention_model("rel_pos_local_attn", [4, 2]), None),
        (adapter(ADAPTER | {"adapter_strategy": {"_target_": STRATEGY, "l2_lambda": 0.1}}), "l2_lambda"),
        (adapter(ATTENTION_ADAPTER), "multi_head_attention_adapter_module.RelPositionMultiHeadAttentionAdapter"),
        (lora(use_dora=True), "peft.tuners.lora.variants.DoraLinearVariant"),
        (lambda model: with_lora(model.encoder, ["pointwise_conv1"]), "peft.tuners.lora.layer.Conv1d"),
    ],
    ids=["linear", "lora", "local attention", "l2_lambda", "attention adapter", "dora", "lora on a convolution"],
)
def test_it_runs_packed_or_the_log_names_what_cannot(prepare, reason):
    expected, actual, log = on_stock_and_switched(trained(prepare))
    assert_same_training(expected, actual)
    assert reason in log if reason else "encoder" in turned_on(log), log
    assert actual[2] == (0 if reason else 2)


@pytest.mark.parametrize("is_training", [False, True])
def test_the_batch_norms_that_nemos_adapter_script_freezes_stay_frozen(is_training):
    def prepare(model):
        adapter(ADAPTER)(model)
        model.freeze()
        model.train().unfreeze_enabled_adapters()
        if not is_training:
            model.train = lambda mode=True: model  # A Trainer leaves the modes as they are.

    expected, actual, log = on_stock_and_switched(trained(prepare, conv_norm_type="batch_norm"))
    assert_same_training(expected, actual)
    assert "encoder" in turned_on(log) and actual[2] == 2


def test_a_model_with_packed_adapters_saves_a_file_for_stock(tmp_path):
    def script():
        adapter(ADAPTER)(model := build_model("ctc", encoder=ENCODER))
        train_by_hand(model, 1)
        model.save_to(tmp_path / "model.nemo")
        return model.state_dict()

    _, weights, _ = on_stock_and_switched(script)
    assert b"collections.ext" not in (tmp_path / "model.nemo").read_bytes()
    torch.testing.assert_close(ASRModel.restore_from(tmp_path / "model.nemo").state_dict(), weights, atol=0, rtol=0)


class AddsTheMean(EncDecCTCModel):
    def forward(self, input_signal, input_signal_length):
        features, frames = self.preprocessor(input_signal=input_signal, length=input_signal_length)
        encoded, frames = self.encoder(audio_signal=features, length=frames)
        scores = self.decoder(encoder_output=encoded + encoded.mean(2, keepdim=True))
        return scores, frames, scores.argmax(2)


@pytest.mark.parametrize("by_the_line", [False, True])
def test_a_head_that_averages_over_padded_frames_trains_packed_to_stocks_weights(by_the_line):
    def prepare(model):
        as_if_built_by(AddsTheMean, model)

    script = trained(prepare, 3)
    if by_the_line:
        expected, actual = script(), trained(prepare, 3, _target_="nemo.collections.ext.PackedConformerEncoder")()
    else:
        expected, actual, _ = on_stock_and_switched(script)
    assert_same_training(expected, actual)
    assert actual[2] == 3


class Listener(pl.LightningModule):
    """It holds SALM's `perception`, whose own adapter is a second Conformer, or any other module that hears."""

    def __init__(self, *ears):
        super().__init__()
        self.ears, self.gain = nn.ModuleList(ears), nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        audio, lengths, *_ = batch
        if isinstance(self.ears[0], ConformerEncoder):
            inputs = {"audio_signal": audio[:, :2200].view(3, SMALL["feat_in"], -1), "length": lengths // 48}
        else:
            inputs = {"input_signal": audio, "input_signal_length": lengths}
        return {"loss": sum((self.gain * ear(**inputs)[0]).sin().mean() for ear in self.ears)}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def front(**others):
    config = build_model("ctc").cfg
    sections = {"preprocessor": config.preprocessor, "spec_augment": MASKS, "encoder": config.encoder}
    return OmegaConf.create(sections | others)


def salm():
    perception = pytest.importorskip("nemo.collections.speechlm2.modules.perception")
    adapter = {**front().encoder, "subsampling_factor": 1}
    return Listener(perception.AudioPerceptionModule(front(modality_adapter=adapter, output_dim=4)))


def labeller(kind, decoder):
    return kind(front(decoder={"feat_in": WIDTH, "num_classes": 3, **decoder}, labels=list("abc"), optim=SGD))


def nest():
    sizes = {"num_classes": 8, "squeeze_single": True}
    return EncDecDenoiseMaskedTokenPredModel(
        front(
            num_books=1,
            **sizes,
            masking={"_target_": MODULES + "RandomBlockMasking", "feat_in": WIDTH, "block_size": 4, "mask_prob": 0.5},
            quantizer={
                "_target_": MODULES + "RandomProjectionVectorQuantizer",
                **{"feat_in": WIDTH, "code_dim": 4, "dist_fn": "l2", "num_books": 1, "combine_time_steps": 2, **sizes},
            },
            decoder={"_target_": MODULES + "MultiSoftmaxDecoder", "feat_in": WIDTH, **sizes},
            loss={"_target_": "nemo.collections.asr.losses.MLMLoss", "combine_time_steps": 2},
            optim=SGD,
        )
    )


def noisy(audio, lengths, *_):
    audio, lengths = audio[:, :9300], lengths.clamp(max=9300)  # The quantizer takes frames in pairs.
    return AudioNoiseBatch(audio=audio, audio_len=lengths, noisy_audio=audio.sin(), noisy_audio_len=lengths)


def labelled(audio, lengths, *_):
    return audio, lengths, torch.arange(3), torch.ones(3)


SGD = {"name": "sgd", "lr": 0.01}
# How to build each, its batch, and its packed passes in a step.
HOLDERS = {
    "a list of two": (lambda: Listener(ConformerEncoder(**SMALL), ConformerEncoder(**SMALL)), None, 2),
    "a frozen recogniser": (lambda: Listener(build_model("rnnt").requires_grad_(False)), None, 1),
    "salm": (salm, None, 1),
    "nest": (nest, noisy, 1),
    "speaker": (lambda: labeller(EncDecSpeakerLabelModel, {"_target_": MODULES + "SpeakerDecoder"}), labelled, 1),
    "classifier": (
        lambda: labeller(EncDecClassificationModel, {"_target_": MODULES + "ConvASRDecoderClassification"}),
        labelled,
        1,
    ),
}


@pytest.mark.parametrize("has_trainer", [True, False])
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "salm")) for name in HOLDERS])
def test_a_conformer_trains_packed_wherever_a_model_holds_it(name, has_trainer):
    build, adapt, passes_in_a_step = HOLDERS[name]

    def script():
        pl.seed_everything(0, verbose=False)
        model, batches = build(), [adapt(*each) if adapt else each for each in map(batch_of, range(2))]
        trainer = make_trainer(callbacks=[losses := Losses()], limit_val_batches=0)
        model.trainer, model.log = trainer, lambda *_, **__: None
        with packed_passes() as passes:
            if has_trainer:
                trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
            else:
                optimizer = model.configure_optimizers()
                for batch in batches:
                    model.training_step(batch, 0)["loss"].backward()
                    optimizer.step()
        return losses.values, model.state_dict(), len(passes)

    expected, actual, log = on_stock_and_switched(script)
    assert_same_training(expected, actual)
    assert "encoder" in turned_on(log) and actual[2] == 2 * passes_in_a_step


def sortformer(streams):
    ctc = build_model("ctc", encoder={"subsampling": "dw_striding", "subsampling_factor": 8}).cfg
    sizes = {"fc_d_model": WIDTH, "tf_d_model": 8}
    chunks = {"chunk_len": 2, "spkcache_len": 16, "fifo_len": 2, "spkcache_update_period": 2} if streams else {}
    config = {
        "sample_rate": 16000,
        "max_num_of_spks": 2,
        "streaming_mode": streams,
        "model_defaults": sizes,
        "preprocessor": OmegaConf.to_container(ctc.preprocessor) | {"sample_rate": 16000},
        "encoder": ctc.encoder,
        "sortformer_modules": {
            "_target_": MODULES + "sortformer_modules.SortformerModules",
            **{"num_spks": 2, "dropout_rate": 0.0, **sizes, **chunks},
        },
        "transformer_encoder": {
            "_target_": MODULES + "transformer.transformer_encoders.TransformerEncoder",
            **{"num_layers": 1, "hidden_size": 8, "inner_size": 8, "num_attention_heads": 2},
        },
        "loss": {"_target_": "nemo.collections.asr.losses.bce_loss.BCELoss", "weight": None, "reduction": "mean"},
        "optim": {"name": "sgd", "lr": 0.01},
    }
    return SortformerEncLabelModel(OmegaConf.create(config))


@pytest.mark.parametrize("streams", [False, True])
def test_sortformer_trains_and_infers_packed(streams):
    def script():
        model, (audio, lengths, *_) = sortformer(streams), batch_of()
        model.setup_optimization()
        model.log_dict = lambda *_, **__: None
        targets = (torch.arange(24).view(3, 4, 2) % 3 == 0).float()
        with packed_passes() as passes:
            loss = model.train().training_step([audio, lengths, targets, torch.tensor([4, 2, 2])], 0)["loss"]
            loss.backward()
            trained = len(passes)
            with torch.no_grad():
                speakers = model.eval()(audio_signal=audio, audio_signal_length=lengths)
        return (loss.detach(), speakers, [each.grad for each in model.encoder.parameters()]), trained, len(passes)

    (expected, *_), (actual, trained, passes), log = on_stock_and_switched(script)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    assert "encoder" in turned_on(log) and "stock's code" not in log and 0 < trained < passes


def test_a_sortformer_whose_own_method_pools_the_encoders_frames_gets_stocks():
    def script():
        model, (audio, lengths, *_) = sortformer(streams=False), batch_of()
        model.setup_optimization()
        model.log_dict, infer = lambda *_, **__: None, model.forward_infer
        model.forward_infer = lambda frames, lengths: infer(frames + frames.mean(1, keepdim=True), lengths)
        return model.training_step([audio, lengths, torch.ones(3, 4, 2), torch.tensor([4, 2, 2])], 0)["loss"].item()

    expected, actual, _ = on_stock_and_switched(script)
    assert actual == pytest.approx(expected, rel=1e-5)
