"""`conf/tts/single_turn.yaml` at any width, with made-up tokenizers and batches of real proportions."""

import random
import string
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen2Config

from nemo_ext.cli.formats.recipes import load_recipe
from nemo_ext.cli.toys.tts_models import tiny_codec, write_models
from nemo_ext.files import recipe_path
from nemo_ext.tts.timeline import within

REAL_WIDTH, REAL_LAYERS = 1536, 28  # Of Qwen2.5-1.5B, whose other proportions `recipe_at` keeps.
CODEBOOKS, LEVELS = 8, (8, 7, 6, 6)  # Of NVIDIA's 21.5 Hz codec: 2,016 codes each.
_TOKENS = 2048
_FRAMES_A_TOKEN, _FRAMES_A_PHONEME = 6, 4


def write_assets(folder: Path) -> None:
    write_models(folder, tiny_codec(codebooks=CODEBOOKS, levels=LEVELS))
    tokenizer = _made_up_tokenizer()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder / "tokenizer")
    tokenizer.save(str(folder / "ipa.json"))


def recipe_at(folder: Path, *, width: int, layers: int) -> DictConfig:
    """The recipe on `write_assets(folder)`, with no data. `width` is a multiple of 24."""
    decoder = folder / f"decoder-{width}-{layers}"
    Qwen2Config(
        vocab_size=8,
        hidden_size=width,
        intermediate_size=width * 35 // 6,
        num_hidden_layers=layers,
        num_attention_heads=12,
        num_key_value_heads=2,
    ).save_pretrained(decoder)
    recipe = load_recipe(recipe_path("tts/single_turn.yaml"), ["~model.train_ds", "~model.validation_ds"])
    model = recipe.model
    model.embedding_dim, model.transformer_hf_backend = width, str(decoder)
    model.codecmodel_path = str(folder / "codec.nemo")
    model.text_tokenizers.english_phoneme.pretrained_model = str(folder / "tokenizer")
    model.phoneme_tokenizer.tokenizer_path = str(folder / "ipa.json")
    model.eval_models = {"asr": str(folder / "asr.nemo"), "speaker": str(folder / "speaker.nemo")}
    del model.target, model.optim.sched
    return recipe


def ragged_batch(
    model: Any, rows: int, *, frames: int, context_frames: int, shortest: float = 0.4, seed: int = 0
) -> dict[str, Any]:
    """Cached codes whose lengths fall evenly from `frames` to the share `shortest` of it: by default 30% padding."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.linspace(frames, shortest * frames, rows).int()
    ids = model.phoneme_tokenizer

    def drawn(limit: int, lengths: torch.Tensor, *middle: int) -> torch.Tensor:
        values = torch.randint(1, limit, (rows, *middle, int(lengths.max())), generator=generator, dtype=torch.int32)
        return values * within(lengths, values.shape[-1]).view(rows, *[1] * len(middle), -1)

    batch: dict[str, Any] = {"raw_texts": ["hello there"] * rows}
    for key, sizes, limit, middle in (
        ("audio_codes", lengths, model.codebook_size, (CODEBOOKS,)),
        ("context_audio_codes", torch.full_like(lengths, context_frames), model.codebook_size, (CODEBOOKS,)),
        ("text", lengths // _FRAMES_A_TOKEN + 2, _TOKENS, ()),
        ("phoneme_tokens", lengths // _FRAMES_A_PHONEME + 3, _TOKENS, ()),
        ("context_text_tokens", torch.full_like(lengths, 6), _TOKENS, ()),
    ):
        batch[key], batch[f"{key}_lens"] = drawn(limit, sizes, *middle), sizes
    batch["phoneme_tokens"][:, 0] = ids.bos_token_id
    for key, eos in (("text", model.eos_id), ("phoneme_tokens", ids.eos_token_id)):
        batch[key][torch.arange(rows), batch[f"{key}_lens"] - 1] = eos
    return batch


def _made_up_tokenizer() -> Tokenizer:
    """Every character, then words of 2 to 8 letters."""
    generator = random.Random(0)
    words = dict.fromkeys(["<pad>", *string.printable])
    while len(words) < _TOKENS:
        words["".join(generator.choices(string.ascii_lowercase, k=generator.randint(2, 8)))] = None
    tokenizer = Tokenizer(
        models.WordPiece(dict(zip(words, range(_TOKENS), strict=True)), unk_token="?", continuing_subword_prefix="")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer
