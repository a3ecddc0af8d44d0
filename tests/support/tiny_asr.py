"""Tiny real NeMo recognisers of each family, and a quiet trainer. The same name always gives the same weights."""

from pathlib import Path

import lightning.pytorch as pl
import torch
from nemo.collections.asr import models
from nemo.collections.common.tokenizers.canary_tokenizer import CanaryTokenizer
from nemo.collections.common.tokenizers.sentencepiece_tokenizer import create_spt_model
from omegaconf import OmegaConf

LABELS = list(" abcdefghijklmnopqrstuvwxyz'")
WIDTH = 16
_MODULES = "nemo.collections.asr.modules."
_FRONT = {
    "sample_rate": 16000,
    "labels": LABELS,
    # Untrained models get every word wrong, so only the character rate tells their hypotheses apart.
    "use_cer": True,
    "log_prediction": False,
    "preprocessor": {
        "_target_": _MODULES + "AudioToMelSpectrogramPreprocessor",
        "features": WIDTH,
        "window_stride": 0.02,
        "dither": 0.0,
        "pad_to": 0,
    },
    "encoder": {
        "_target_": _MODULES + "ConformerEncoder",
        "feat_in": WIDTH,
        "n_layers": 1,
        "d_model": WIDTH,
        "n_heads": 2,
        "subsampling_factor": 2,
        "conv_kernel_size": 3,
        "conv_norm_type": "layer_norm",
        "pos_emb_max_len": 200,
        **dict.fromkeys(["dropout", "dropout_pre_encoder", "dropout_emb", "dropout_att"], 0.0),
    },
    "optim": {"name": "sgd", "lr": 1e-3},
}
_CTC_DECODER = {
    "_target_": _MODULES + "ConvASRDecoder",
    "feat_in": WIDTH,
    "num_classes": len(LABELS),
    "vocabulary": LABELS,
}
_TRANSDUCER = {
    "encoder": {"subsampling_factor": 8},  # The loss is a Python loop on a CPU.
    "model_defaults": {"enc_hidden": WIDTH, "pred_hidden": WIDTH},
    "decoder": {"_target_": _MODULES + "RNNTDecoder", "prednet": {"pred_hidden": WIDTH, "pred_rnn_layers": 1}},
    "joint": {"_target_": _MODULES + "RNNTJoint", "jointnet": {"joint_hidden": WIDTH, "activation": "relu"}},
    "decoding": {"strategy": "greedy_batch", "greedy": {"max_symbols": 2}},
    "loss": {"loss_name": "pytorch"},
}
_FUSED = {"joint": {"fuse_loss_wer": True, "fused_batch_size": 2}}
_TDT = {
    "joint": {"num_extra_outputs": 3},
    "loss": {"loss_name": "tdt", "tdt_kwargs": {"durations": [0, 1, 2]}},
    "decoding": {"model_type": "tdt", "durations": [0, 1, 2]},
    "compute_eval_loss": False,  # NeMo's TDT loss needs CUDA.
}
_HYBRID = {"encoder": {"subsampling_factor": 4}, "aux_ctc": {"ctc_loss_weight": 0.3, "use_cer": True}}
INTER_CTC = {"interctc": {"loss_weights": [0.2], "apply_at_layers": [0]}}
_FAMILIES = {
    "ctc": (models.EncDecCTCModel, [{"decoder": _CTC_DECODER}]),
    "rnnt": (models.EncDecRNNTModel, [_TRANSDUCER]),
    "fused": (models.EncDecRNNTModel, [_TRANSDUCER, _FUSED]),
    "tdt": (models.EncDecRNNTModel, [_TRANSDUCER, _FUSED, _TDT]),
    "hybrid": (models.EncDecHybridRNNTCTCModel, [_TRANSDUCER, _FUSED, _HYBRID, {"aux_ctc": {"decoder": _CTC_DECODER}}]),
}


def data(manifest, batch_size, **options):
    """A `*_ds` section."""
    paths = [str(path) for path in manifest] if isinstance(manifest, list) else manifest and str(manifest)
    section = {"manifest_filepath": paths, "sample_rate": 16000, "labels": LABELS, "shuffle": False}
    return {**section, "batch_size": batch_size, **options}


def build_model(family, trainer=None, *, tokenizers=None, **options):
    """`family` is a key of `_FAMILIES`, or "canary", which needs the folder from `write_canary_tokenizers`."""
    kind, parts = (models.EncDecMultiTaskModel, [_canary(tokenizers)]) if family == "canary" else _FAMILIES[family]
    config = OmegaConf.merge(_FRONT, *parts, options)
    sections = {name: config.pop(name) for name in ("train_ds", "validation_ds", "test_ds") if name in config}
    torch.manual_seed(0)
    weights = kind(config.copy()).state_dict() if sections else None  # Setting up lhotse reseeds torch.
    model = kind(OmegaConf.merge(config, sections), trainer=trainer)
    if weights:
        model.load_state_dict(weights)
    return model


def make_trainer(world_size=1, callbacks=(), **options):
    defaults = {
        "accelerator": "cpu",
        "devices": world_size,
        "strategy": "ddp" if world_size > 1 else "auto",
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "log_every_n_steps": 1000,
    }
    return pl.Trainer(callbacks=list(callbacks), **{**defaults, **options})


def write_canary_tokenizers(folder: Path, texts):
    CanaryTokenizer.build_special_tokenizer(["transcribe", "translate", "en", "de"], folder / "special")
    (folder / "text.txt").write_text("\n".join(texts))
    create_spt_model(str(folder / "text.txt"), 32, -1, False, tokenizer_type="bpe", output_dir=str(folder / "text"))
    return folder


def _canary(tokenizers):
    languages = {"spl_tokens": "special", "en": "text", "de": "text"}
    metrics = "nemo.collections.asr.metrics."
    return {
        "prompt_format": "canary",
        "restore_timestamps_model": False,
        "model_defaults": dict.fromkeys(["asr_enc_hidden", "lm_enc_hidden", "lm_dec_hidden"], WIDTH),
        "tokenizer": {
            "dir": None,
            "type": "agg",
            "langs": {name: {"dir": str(tokenizers / folder), "type": "bpe"} for name, folder in languages.items()},
            "custom_tokenizer": {
                "_target_": "nemo.collections.common.tokenizers.canary_tokenizer.CanaryTokenizer",
                "tokenizers": None,
            },
        },
        "transf_decoder": {
            "_target_": _MODULES + "transformer.get_nemo_transformer",
            "model_name": None,
            "pretrained": False,
            "encoder": None,
            "pre_ln_final_layer_norm": True,
            "config_dict": {
                # Reached before the limit set by the encoding, which depends on padding.
                "max_sequence_length": 40,
                "num_token_types": 0,
                "hidden_size": WIDTH,
                "inner_size": WIDTH,
                "num_layers": 1,
                "num_attention_heads": 2,
                "pre_ln": True,
                "vocab_size": None,
            },
        },
        "head": {
            "_target_": "nemo.collections.asr.parts.submodules.token_classifier.TokenClassifier",
            "hidden_size": WIDTH,
            "num_classes": None,
        },
        "decoding": {"strategy": "beam", "beam": {"beam_size": 1, "max_generation_delta": 50}},
        "loss": {"_target_": "nemo.collections.common.losses.smoothed_cross_entropy.SmoothedCrossEntropyLoss"},
        "multitask_metrics_cfg": {
            "log_prediction": False,
            "metrics": {
                "wer": {"_target_": metrics + "WER", "use_cer": True, "constraint": ".source_lang==.target_lang"},
                "bleu": {
                    "_target_": metrics + "BLEU",
                    "bleu_tokenizer": "char",
                    "n_gram": 2,
                    "smooth": True,
                    "constraint": ".source_lang!=.target_lang",
                },
            },
        },
    }
