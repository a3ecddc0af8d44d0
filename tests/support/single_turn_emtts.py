"""The single-turn recipe, narrow: phonemes, the character encoder, a local transformer and 16 x 2,024 logits."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import lightning.pytorch as pl
from omegaconf import OmegaConf

from nemo_ext.cli.toys import single_turn
from tests.support.tiny_emtts import Stock


@functools.cache
def assets():
    folder = Path(tempfile.mkdtemp(prefix="single-turn-emtts-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    pl.seed_everything(0, verbose=False)
    single_turn.write_assets(folder)
    return folder


def build_model(kind=Stock, *, layers=1, **options):
    config = OmegaConf.to_container(single_turn.recipe_at(assets(), width=24, layers=layers).model, resolve=True)
    pl.seed_everything(0, verbose=False)
    return kind(OmegaConf.create(config | {"run_val_inference": False} | options))


def make_batch(model, rows=3, frames=17):
    """With contexts of different lengths, the last one empty."""
    batch = single_turn.ragged_batch(model, rows, frames=frames, context_frames=7)
    batch["context_audio_codes_lens"][1:] = 4
    batch["context_audio_codes_lens"][-1] = 0
    batch["context_text_tokens_lens"][0] = 3
    return batch
