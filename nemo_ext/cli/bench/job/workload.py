"""The job benchmark's speech and models. The models are built from stock's classes."""

from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from nemo.collections.asr.models import ASRModel, EncDecCTCModel, EncDecHybridRNNTCTCModel
from nemo.collections.asr.parts.preprocessing.segment import AudioSegment
from omegaconf import OmegaConf

from nemo_ext.cli.bench.encoder.models import FAST_CONFORMER_LARGE
from nemo_ext.cli.bench.kernels.contenders import ASR_RECIPE, MASK_RECIPE
from nemo_ext.cli.bench.transducer.work import DURATIONS, SIGMA, TOKENS_A_SECOND
from nemo_ext.cli.toys.synthetic_speech import write_corpus
from nemo_ext.training.manifests.manifest import Utterance, read_manifest, sample_of, write_manifest

SAMPLE_RATE = 16_000
# One character for each token, so that no tokenizer has to be trained.
VOCABULARY = [" ", *(chr(0x4E00 + index) for index in range(1023))]

_MODULES = "nemo.collections.asr.modules."
_MELS, _JOINT_WIDTH = 128, 640
_POOLED_UTTERANCES = 40


def write_utterances(folder: Path, speech: Path | None, count: int) -> Path:
    """Log-normal durations with a mean near 7 s, as in LibriSpeech's dev sets. No step's time depends on the text."""
    sources = sample_of(read_manifest(speech or write_corpus(folder / "digits.json", 12)), _POOLED_UTTERANCES)
    pool = np.concatenate(
        [AudioSegment.from_file(str(each.audio), SAMPLE_RATE, channel_selector="average").samples for each in sources]
    )
    generator = np.random.default_rng(0)
    utterances = []
    for index, seconds in enumerate(generator.lognormal(np.log(6.3), 0.47, count).clip(1.5, 16.7).round(2)):
        samples = pool.take(generator.integers(len(pool)) + np.arange(round(seconds * SAMPLE_RATE)), mode="wrap")
        soundfile.write(path := folder / f"{index}.wav", samples, SAMPLE_RATE)
        text = "".join(generator.choice(VOCABULARY[1:], round(TOKENS_A_SECOND * seconds)))
        utterances.append(Utterance(path, float(seconds), text))
    return write_manifest(folder / "utterances.json", utterances)


def build_model(head: str, *, layers: int, width: int) -> ASRModel:
    """A FastConformer whose `head` is `ctc`, or Parakeet's `hybrid`. The same arguments give the same weights."""
    sizes = {"n_layers": layers, "d_model": width, "subsampling_conv_channels": width // 2}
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
        "encoder": {"_target_": _MODULES + "ConformerEncoder", **FAST_CONFORMER_LARGE, **sizes},
        "optim": {"name": "adamw", "lr": 1e-5, "betas": [0.9, 0.98], "weight_decay": 1e-3},
    }
    torch.manual_seed(0)
    if head == "ctc":
        return EncDecCTCModel(OmegaConf.create(config | {"decoder": ctc_decoder, "ctc_reduction": "mean_volume"}))
    aux_ctc = {"ctc_loss_weight": 0.3, "decoder": ctc_decoder}
    return EncDecHybridRNNTCTCModel(OmegaConf.create(config | _transducer(width) | {"aux_ctc": aux_ctc}))


def _transducer(width: int) -> dict[str, Any]:
    prednet = {"pred_hidden": _JOINT_WIDTH, "pred_rnn_layers": 1, "dropout": 0.2}
    return {
        "model_defaults": {"enc_hidden": width, "pred_hidden": _JOINT_WIDTH},
        "decoder": {"_target_": _MODULES + "RNNTDecoder", "prednet": prednet},
        "joint": {
            "_target_": _MODULES + "RNNTJoint",
            "jointnet": {"joint_hidden": _JOINT_WIDTH, "activation": "relu", "dropout": 0.2},
            "num_extra_outputs": len(DURATIONS),
            "fuse_loss_wer": True,
            "fused_batch_size": 4,
        },
        "loss": {"loss_name": "tdt", "tdt_kwargs": {"durations": DURATIONS, "sigma": SIGMA, "omega": 0.1}},
        "decoding": {
            "strategy": "greedy_batch",
            "model_type": "tdt",
            "durations": DURATIONS,
            "greedy": {"max_symbols": 10},
        },
    }
