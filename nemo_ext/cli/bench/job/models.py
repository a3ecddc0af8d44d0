"""FastConformer-Large with a CTC head, or with Parakeet's hybrid TDT and CTC heads, from stock's classes."""

from typing import Any

import torch
from nemo.collections.asr.models import ASRModel, EncDecCTCModel, EncDecHybridRNNTCTCModel
from omegaconf import OmegaConf

from nemo_ext.cli.bench.job.data import SAMPLE_RATE, VOCABULARY
from nemo_ext.cli.bench.kernels.contenders import ASR_RECIPE, MASK_RECIPE

_MODULES = "nemo.collections.asr.modules."
_MELS, _JOINT_WIDTH, _DURATIONS = 128, 640, [0, 1, 2, 3, 4]


def build_model(head: str, *, layers: int, width: int) -> ASRModel:
    """`head` is `ctc` or `hybrid`. The same arguments give the same weights."""
    ctc_decoder = {
        "_target_": _MODULES + "ConvASRDecoder",
        "feat_in": width,
        "num_classes": len(VOCABULARY),
        "vocabulary": VOCABULARY,
    }
    config = {
        "sample_rate": SAMPLE_RATE,
        "labels": VOCABULARY,
        "log_prediction": False,
        "preprocessor": {"_target_": _MODULES + "AudioToMelSpectrogramPreprocessor", **ASR_RECIPE, "features": _MELS},
        "spec_augment": {"_target_": _MODULES + "SpectrogramAugmentation", **MASK_RECIPE},
        "encoder": _encoder(layers, width),
        "optim": {"name": "adamw", "lr": 1e-5, "betas": [0.9, 0.98], "weight_decay": 1e-3},
    }
    torch.manual_seed(0)
    if head == "ctc":
        return EncDecCTCModel(OmegaConf.create(config | {"decoder": ctc_decoder, "ctc_reduction": "mean_volume"}))
    aux_ctc = {"ctc_loss_weight": 0.3, "decoder": ctc_decoder}
    return EncDecHybridRNNTCTCModel(OmegaConf.create(config | _transducer(width) | {"aux_ctc": aux_ctc}))


def _encoder(layers: int, width: int) -> dict[str, Any]:
    return {
        "_target_": _MODULES + "ConformerEncoder",
        "feat_in": _MELS,
        "n_layers": layers,
        "d_model": width,
        "n_heads": 8,
        "subsampling": "dw_striding",
        "subsampling_factor": 8,
        "subsampling_conv_channels": width // 2,
        "conv_kernel_size": 9,
        "dropout_emb": 0.0,
        "dropout_att": 0.1,
    }


def _transducer(width: int) -> dict[str, Any]:
    prednet = {"pred_hidden": _JOINT_WIDTH, "pred_rnn_layers": 1, "dropout": 0.2}
    return {
        "model_defaults": {"enc_hidden": width, "pred_hidden": _JOINT_WIDTH},
        "decoder": {"_target_": _MODULES + "RNNTDecoder", "prednet": prednet},
        "joint": {
            "_target_": _MODULES + "RNNTJoint",
            "jointnet": {"joint_hidden": _JOINT_WIDTH, "activation": "relu", "dropout": 0.2},
            "num_extra_outputs": len(_DURATIONS),
            "fuse_loss_wer": True,
            "fused_batch_size": 4,
        },
        "loss": {"loss_name": "tdt", "tdt_kwargs": {"durations": _DURATIONS, "sigma": 0.02, "omega": 0.1}},
        "decoding": {
            "strategy": "greedy_batch",
            "model_type": "tdt",
            "durations": _DURATIONS,
            "greedy": {"max_symbols": 10},
        },
    }
