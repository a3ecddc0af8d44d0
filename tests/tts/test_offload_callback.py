"""CUDA graphs, the other TTS classes, and the options that the callback meets on stock's class."""

import json

import lightning.pytorch as pl
import pytest
import torch
from nemo.collections.asr.models import EncDecRNNTModel
from nemo.collections.tts.models import AudioCodecModel, EasyMagpieTTSModelOnlinePO, MagpieTTSModel
from omegaconf import OmegaConf

from nemo_ext import OffloadAuxiliaryModels
from nemo_ext.cli.toys.tts_models import SAMPLE_RATE
from nemo_ext.errors import InputError
from nemo_ext.replacements import EMTTS_TARGET
from nemo_ext.tts.offload.auxiliary_models import AuxiliaryModelOffloader
from nemo_ext.tts.offload.placement import PlacementPolicy
from tests.support.simulated_device_or_cuda import on_second_device
from tests.support.tiny_emtts import Stock, assets, build_model, loader, make_batch, make_trainer, model_config
from tests.support.tiny_emtts_on_device import Witness, assert_equal_on, on_device, trainer_on

MODULES = "nemo.collections.asr.modules."


def held_transducer(device):
    asr_config = build_model(run_val_inference=True)._eval_asr_model.cfg
    config = {key: asr_config[key] for key in ("sample_rate", "labels", "preprocessor", "encoder")} | {
        "model_defaults": {"enc_hidden": 16, "pred_hidden": 8},
        "decoder": {"_target_": MODULES + "RNNTDecoder", "prednet": {"pred_hidden": 8, "pred_rnn_layers": 1}},
        "joint": {"_target_": MODULES + "RNNTJoint", "jointnet": {"joint_hidden": 8, "activation": "relu"}},
        "decoding": {"strategy": "greedy_batch", "greedy": {"max_symbols": 2}},
    }
    owner = torch.nn.Module()
    owner._eval_asr_model = transducer = EncDecRNNTModel(OmegaConf.create(config))
    offloader = AuxiliaryModelOffloader(owner, device)
    offloader.take_validation_models(lambda _: None)
    return transducer, offloader


@pytest.mark.slow
@on_second_device
def test_a_held_transducer_captures_no_graphs_and_gets_them_back_afterwards(device):
    transducer, offloader = held_transducer(device)
    computer, (held,) = transducer.decoding.decoding.decoding_computer, offloader.validation_models
    for _ in range(2):
        held.upload()
        assert computer.cuda_graphs_mode is None
        held.evict()
    offloader.release()
    assert computer.cuda_graphs_mode is not None


@pytest.mark.cuda
def test_a_transducer_hears_the_same_after_its_weights_have_moved():
    transducer, offloader = held_transducer(torch.device("cuda", 0))
    (held,), audio, heard, nan_fillers = offloader.validation_models, [torch.randn(SAMPLE_RATE)] * 2, [], []
    for _ in range(3):
        held.upload()
        heard.append([hypothesis.text for hypothesis in transducer.transcribe(audio, verbose=False)])
        assert transducer.decoding.decoding.decoding_computer.state is None  # It captured no graph.
        held.evict()
        nan_fillers += [torch.full_like(weight, torch.nan, device="cuda") for weight in transducer.parameters()]
    assert all(heard[0])
    assert heard == [heard[0]] * 3


def magpie(folder):
    codec = AudioCodecModel.restore_from(str(assets() / "codec.nemo"), map_location="cpu")
    OmegaConf.set_struct(codec.cfg, False)
    codec.cfg.discriminator = {  # This class insists on one.
        "_target_": "nemo.collections.tts.modules.audio_codec_modules.MultiResolutionDiscriminatorSTFT",
        "resolutions": [[64, 16, 64]],
        "stft_bands": [[0.0, 1.0]],
    }
    codec.save_to(str(folder / "codec.nemo"))
    layers = {
        "n_layers": 1,
        "d_model": 16,
        "d_ffn": 16,
        "sa_n_heads": 1,
        "kernel_size": 1,
        "use_learnable_pos_emb": True,
    }
    config = {key: model_config()[key] for key in ("text_tokenizers", "optim")} | {
        "model_type": "decoder_context_tts",
        "codecmodel_path": str(folder / "codec.nemo"),
        "embedding_dim": 16,
        "use_text_conditioning_encoder": False,
        "context_duration_min": 0.16,
        "context_duration_max": 0.16,
        "prior_scaling_factor": None,
        "prior_end_step": 0,
        "prior_scaledown_start_step": 0,
        "encoder": layers,
        "decoder": layers | {"has_xattn": True, "xa_d_memory": 16, "xa_n_heads": 1},
    }
    pl.seed_everything(0, verbose=False)
    return MagpieTTSModel(OmegaConf.create(config))


@pytest.mark.slow
@on_second_device
def test_magpies_codec_waits_on_the_host_and_training_is_the_same(device, tmp_path):
    runs = []
    for callbacks in ([], [OffloadAuxiliaryModels()]):
        model, witness = magpie(tmp_path), Witness()
        batches = loader([make_batch(), make_batch(1, raw=("audio",))])
        trainer = trainer_on(device, tmp_path, callbacks=[witness, *callbacks])
        trainer.fit(model, batches)
        runs.append((witness, model.state_dict(), len(trainer.optimizers[0].param_groups[0]["params"])))
    assert [witness.training for witness, *_ in runs] == [[{"codec"}, {"codec"}], [set(), {"codec"}]]
    assert_equal_on(device, *([witness.losses, *rest] for witness, *rest in runs))


@pytest.mark.slow
@on_second_device
def test_the_reference_models_frozen_parts_leave_and_its_codec_comes_back_for_a_raw_context(device, tmp_path):
    torch.save({"state_dict": build_model().state_dict()}, tmp_path / "reference.ckpt")

    class OneStep(EasyMagpieTTSModelOnlinePO):
        def training_step(self, batch, batch_idx):
            codes = batch["audio_codes"], batch["audio_codes_lens"]
            self._run_easy_process_batch(self._reference_model, batch, *codes, mode="val")
            seen.append((on_device(self), on_device(self._reference_model)))

    seen = []
    model = build_model(
        OneStep, run_val_inference=True, eval_models=None, reference_model_ckpt_path=str(tmp_path / "reference.ckpt")
    )
    batches = loader([make_batch(), make_batch(raw=("context_audio",))])
    trainer_on(device, tmp_path, callbacks=[OffloadAuxiliaryModels()]).fit(model, batches)
    assert seen == [({"asr", "speaker"}, set()), ({"asr", "speaker"}, {"codec"})]
    assert on_device(model.to(device)._reference_model) == {"codec", "asr", "speaker"}


def test_the_callback_scores_with_the_models_that_eval_models_names(tmp_path):
    model = build_model(run_val_inference=True)
    asr = model._eval_asr_model
    asr.decoder.decoder_layers[0].bias.data[1] = 100  # It hears one "a".
    asr.save_to(str(tmp_path / "asr.nemo"))
    model = build_model(
        run_val_inference=True,
        eval_models={"asr": str(tmp_path / "asr.nemo"), "speaker": str(assets() / "speaker.nemo")},
    )
    make_trainer(tmp_path, callbacks=[OffloadAuxiliaryModels()]).validate(model, loader([make_batch()]), verbose=False)
    assert json.loads((tmp_path / "val_audios/rank0_batch0_idx0_metrics.json").read_text())["pred_transcript"] == "a"


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Stock, {"target": EMTTS_TARGET}, "would name a class that did not train it"),
        (
            EasyMagpieTTSModelOnlinePO,
            {"reference_free": True, "run_val_inference": True},
            r"does not read model\.eval_models",
        ),
    ],
)
def test_the_callback_refuses_what_the_class_would_ignore(tmp_path, kind, options, message):
    with pytest.raises(InputError, match=message):
        make_trainer(tmp_path, callbacks=[OffloadAuxiliaryModels()]).fit(
            build_model(kind, **options), loader([make_batch()])
        )


def test_the_policy_says_why_it_would_move_nothing(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.strategy.connect(build_model())
    assert "on the CPU" in PlacementPolicy().why_not_useful(trainer)
    trainer = trainer_on(torch.device("meta"), tmp_path)
    trainer.strategy.connect(build_model())
    assert PlacementPolicy().why_not_useful(trainer) is None
    assert "switched off" in PlacementPolicy(codec=False, validation_models=False).why_not_useful(trainer)
