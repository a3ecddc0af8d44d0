"""What a training step keeps for its backward pass at the real size, counted without doing its arithmetic."""

from pathlib import Path
from typing import Any

import torch
from omegaconf import open_dict
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nemo_ext.cli.measuring import tally
from nemo_ext.cli.measuring.report import Row
from nemo_ext.cli.toys import single_turn
from nemo_ext.tts.lean.steps import skip_comparison
from nemo_ext.tts.model import OffloadedEasyMagpieTTSModel

BUDGET = "30GiB"
_LARGE = 200_000  # elements
_FRAMES, _CONTEXT_FRAMES = 130, 108  # 6 s and 5 s at 21.5 Hz.
_MEAN_ROWS = 34  # About 4,400 positions in the decoder, which is the mean of NVIDIA's recipe.
COLUMNS = {
    "Batch at the real size": "{batch}",
    "Decoder positions": "{slots:,}",
    "Kept, GiB": "{without_recomputing:GiB}",
    f"With `activation_budget: {BUDGET}`": "{under_budget:GiB}",
}


class _WithoutArithmetic(TorchDispatchMode):
    """An operation on a large float tensor only allocates its result."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if func.is_view or not any(tensor.is_floating_point() and tensor.numel() > _LARGE for tensor in given):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return args[0]
        args, kwargs = tree_map_only(Tensor, lambda tensor: _empty_like(tensor, "meta"), (args, kwargs))
        kwargs = {key: value for key, value in kwargs.items() if key != "device"}
        return tree_map_only(Tensor, lambda tensor: _empty_like(tensor, "cpu"), func(*args, **kwargs))


def bytes_kept(model: Any, batch: dict[str, Any], *, mixed: bool) -> int:
    """All that a step's forward pass allocates and its loss keeps alive. `mixed` is bf16-mixed."""
    skip_comparison(model)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=mixed)
    return tally.bytes_kept(autocast(lambda: model.train().training_step(batch, 0)))


def kept_at_real_size(folder: Path) -> list[Row]:
    """In bf16-mixed with 4% padding, for a mean batch and for one four times as large."""
    config = single_turn.recipe_at(folder, width=single_turn.REAL_WIDTH, layers=single_turn.REAL_LAYERS).model
    config.cfg_unconditional_prob = config.dropout_text_input_prob = config.phoneme_corruption_batch_prob = 0.0
    with _WithoutArithmetic():
        model = OffloadedEasyMagpieTTSModel(config).cpu()
    slots: list[int] = []
    model.decoder.norm.register_forward_hook(lambda _, __, output: slots.append(output.shape[:2].numel()))

    def kept(batch: dict[str, Any], recompute: bool | str, budget: str | None) -> int:
        with open_dict(model.cfg):
            model.cfg.recompute, model.cfg.activation_budget = recompute, budget
        with _WithoutArithmetic():
            return bytes_kept(model, batch, mixed=True)

    results = []
    for name, rows in (("The mean", _MEAN_ROWS), ("Four times the mean", 4 * _MEAN_ROWS)):
        batch = single_turn.ragged_batch(model, rows, frames=_FRAMES, context_frames=_CONTEXT_FRAMES, shortest=0.92)
        whole, bounded = kept(batch, False, None), kept(batch, "auto", BUDGET)
        results.append({"batch": name, "slots": slots[-1], "without_recomputing": whole, "under_budget": bounded})
    return results


def _empty_like(tensor: Tensor, device: str) -> Tensor:
    """Pages that are never written take no memory."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
