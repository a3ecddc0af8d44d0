"""A whole training step, stock against ours: a kernel's ratio is not a job's."""

import copy
import functools
from collections.abc import Sequence

import torch
from nemo.collections.asr.models import EncDecCTCModel
from omegaconf import OmegaConf
from torch import Tensor

from nemo_ext.cli.bench.kernels.contenders import MASK_RECIPE, noise_batch
from nemo_ext.cli.bench.kernels.measure import Comparison, compare
from nemo_ext.cli.convert.config import to_stock
from nemo_ext.cli.formats.recipes import load_recipe, section
from nemo_ext.files import recipe_path
from nemo_ext.switch.accelerate import accelerate

# The demo's model, and the sizes of NeMo's Conformer-CTC Small.
ENCODERS: tuple[dict[str, int], ...] = (
    {},
    {"n_layers": 16, "d_model": 176, "subsampling_conv_channels": -1, "conv_kernel_size": 31},
)


def compare_training_step(encoder: dict[str, int], device: torch.device, *, rows: int, rounds: int) -> Comparison:
    path = recipe_path("asr/conformer_ctc_small.yaml")
    recipe = load_recipe(path, ["~model.train_ds", "~model.validation_ds", "~model.optim"])
    recipe.model.merge_with({"encoder": encoder, "spec_augment": MASK_RECIPE})
    config = to_stock(section(recipe, "model", path) or {})
    stock, ours = (EncDecCTCModel(OmegaConf.create(copy.deepcopy(config))).to(device).train() for _ in range(2))
    steps = [
        functools.partial(_step, model, torch.optim.AdamW(model.parameters(), lr=1e-4))
        for model in (stock, accelerate(ours))
    ]
    work = f"Training step, {stock.num_weights / 1e6:.1f} M Conformer, {rows} × 16 s"
    return compare(work, "baseline", (steps[0], steps[1]), noise_batch(device, rows=rows), rounds)


def ctc_step(model: EncDecCTCModel, optimizer: torch.optim.Optimizer, batch: Sequence[Tensor]) -> None:
    """Forward, backward and update, with no Trainer around them to add to the time."""
    audio, audio_lengths, tokens, token_lengths = batch
    log_probs, frames, _ = model(input_signal=audio, input_signal_length=audio_lengths)
    model.loss(log_probs=log_probs, targets=tokens, input_lengths=frames, target_lengths=token_lengths).backward()
    optimizer.step()
    optimizer.zero_grad()


def _step(model: EncDecCTCModel, optimizer: torch.optim.Optimizer, audio: Tensor, lengths: Tensor) -> None:
    tokens = (torch.arange(150, device=audio.device) % 27).expand(len(audio), -1)
    ctc_step(model, optimizer, (audio, lengths, tokens, torch.full_like(lengths, 150)))
