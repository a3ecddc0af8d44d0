"""A tiny real EasyMagpieTTS, with batches and a trainer for it. Nothing is downloaded."""

import atexit
import functools
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import torch
from nemo.collections.asr.models import ASRModel, EncDecRNNTBPEModel, EncDecSpeakerLabelModel
from nemo.collections.tts.models import easy_magpietts
from omegaconf import OmegaConf
from transformers import (
    GenerationConfig,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    WhisperProcessor,
    WhisperTokenizer,
)

from nemo_ext.cli.toys.tts_models import SAMPLES_PER_FRAME, random_codes_batch, tiny_recipe, write_models

Stock = easy_magpietts.EasyMagpieTTSModel
MULTI_TURN = {"use_multiturn_dataset": True, "condition_on_user_speech": True}
CONVERTER = {
    "vector_quantizer": {
        "_target_": "nemo.collections.tts.modules.audio_codec_modules.GroupFiniteScalarQuantizer",
        "num_groups": 1,
        "num_levels_per_group": [10, 10, 10, 10],
    }
}


@functools.cache
def assets() -> Path:
    """A folder with the tiny codec, ASR, speaker and Whisper models: the same weights in every process."""
    folder = Path(tempfile.mkdtemp(prefix="tiny-emtts-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    # NeMo saves only on what it takes to be rank 0.
    with torch.random.fork_rng(devices=[], device_type="cpu"), mock.patch.dict(os.environ, RANK="0"):
        torch.manual_seed(0)
        write_models(folder)
        _write_whisper(folder / "whisper")
    return folder


def _write_whisper(folder):
    special = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|zh|>", "<|de|>"]
    special += ["<|translate|>", "<|transcribe|>", "<|notimestamps|>"]
    ids = {token: index for index, token in enumerate([*"abcdefghijklmnopqrstuvwxyzĠ", *special])}
    tokenizer = WhisperTokenizer(vocab=ids, merges=[], additional_special_tokens=special[1:])
    end = ids["<|endoftext|>"]
    tokens = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": end + 1}
    sizes = {
        f"{part}_{size}": value
        for part in ("encoder", "decoder")
        for size, value in (("layers", 1), ("attention_heads", 1), ("ffn_dim", 16))
    }
    model = WhisperForConditionalGeneration(
        WhisperConfig(vocab_size=len(ids), d_model=16, init_std=0.5, begin_suppress_tokens=None, **sizes, **tokens)
    )
    model.generation_config = GenerationConfig(
        max_length=8,
        suppress_tokens=[ids[name] for name in special],
        forced_decoder_ids=[[1, None], [2, ids["<|transcribe|>"]]],  # As in OpenAI's checkpoints.
        **tokens,
    )
    model.save_pretrained(folder)
    WhisperProcessor(WhisperFeatureExtractor(), tokenizer).save_pretrained(folder)


def model_config(**options):
    """The tiny recipe's model, single-turn, with no data and no validation inference, and `options` on top."""
    config = OmegaConf.to_container(tiny_recipe(assets()).model, resolve=True)
    for key in (
        "target",
        "offload",
        "train_ds",
        "validation_ds",
        "run_val_inference",
        "mask_user_on_loss",
        *MULTI_TURN,
    ):
        del config[key]
    config["eval_models"]["whisper"] = str(assets() / "whisper")
    return OmegaConf.create({**config, **options})


@contextmanager
def downloads_redirected():
    """Stock hard-codes the names of its validation models; give it the tiny ones in place of a download."""
    folder = assets()

    def nemo_file(kind, name):
        return lambda *_, **__: kind.restore_from(str(folder / name), map_location="cpu")

    def whisper_part(kind):
        return mock.Mock(from_pretrained=lambda _: kind.from_pretrained(folder / "whisper"))

    with (
        mock.patch.object(EncDecRNNTBPEModel, "from_pretrained", nemo_file(ASRModel, "asr.nemo")),
        mock.patch.object(
            EncDecSpeakerLabelModel, "from_pretrained", nemo_file(EncDecSpeakerLabelModel, "speaker.nemo")
        ),
        mock.patch.object(easy_magpietts, "WhisperProcessor", whisper_part(WhisperProcessor)),
        mock.patch.object(
            easy_magpietts, "WhisperForConditionalGeneration", whisper_part(WhisperForConditionalGeneration)
        ),
    ):
        yield


def build_model(kind=Stock, *, trainer=None, generated_steps=6, **options):
    """A `kind` of EMTTS, seeded so that every kind starts from the same weights.

    An untrained model babbles for 330 steps in each validation batch, so generation stops after `generated_steps`.
    """
    config = model_config(**options)
    pl.seed_everything(0, verbose=False)
    with downloads_redirected():
        model = kind(config, trainer=trainer)
    if generated_steps:
        generate = model.infer_batch
        model.infer_batch = lambda batch, **rest: generate(batch, **{**rest, "max_decoder_steps": generated_steps})
    return model


def make_batch(seed=0, *, rows=2, frames=12, raw=()):
    """A batch of cached codes, except that the keys in `raw` ("audio", "context_audio") are waveforms."""
    batch = random_codes_batch(rows, frames, seed)
    generator = torch.Generator().manual_seed(seed)
    for key in raw:
        samples = batch.pop(f"{key}_codes").shape[-1] * SAMPLES_PER_FRAME
        batch[key] = 0.1 * torch.randn(rows, samples, generator=generator)
        batch[f"{key}_lens"] = batch.pop(f"{key}_codes_lens") * SAMPLES_PER_FRAME
    return batch


def with_user_turns(batch, turns=((0, 320, 1600),)):
    """`batch` with noise for each of the user's `turns`: (row, start sample, end sample)."""
    indices = torch.tensor(turns)
    lengths = indices[:, 2] - indices[:, 1]
    audio = 0.1 * torch.randn(len(turns), int(lengths.max()), generator=torch.Generator().manual_seed(1))
    return {
        **batch,
        "user_audio_turn_splitted": audio,
        "user_audio_turn_splitted_lens": lengths,
        "user_audio_turn_splitted_indices": indices,
    }


def loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=dict)


def make_trainer(folder, **options):
    """A quiet one-epoch CPU trainer, with `options` on top."""
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": False,
    }
    return pl.Trainer(default_root_dir=folder, **{**defaults, **options})
