"""What a training step keeps for its backward pass at the real size, counted without doing its arithmetic."""

import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from omegaconf import open_dict
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nemo_ext.cli.measuring.report import table
from nemo_ext.cli.toys.quiet import quietly
from nemo_ext.cli.toys.toy_tts import single_turn
from nemo_ext.ops.activation_budget import format_bytes
from nemo_ext.tts.lean.steps import skip_comparison
from nemo_ext.tts.model import OffloadedEasyMagpieTTSModel

BUDGET = "30GiB"
_LARGE = 200_000  # Elements.
_FRAMES, _CONTEXT_FRAMES = 130, 108  # 6 s and 5 s at 21.5 Hz.
_MEAN_ROWS = 34  # About 4,400 of the decoder's slots, which is the mean of NVIDIA's recipe.


@dataclass(frozen=True)
class Kept:
    batch: str
    slots: int
    without_recomputing: int
    under_budget: int


class _Allocations(TorchDispatchMode):
    """Follows the storages that are made inside it. With `skips_large`, a large float result is left untouched."""

    def __init__(self, skips_large: bool) -> None:
        super().__init__()
        self._skips_large = skips_large
        self._storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

    def alive(self) -> int:
        return sum(storage.nbytes() for storage in self._storages.values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_large = any(tensor.is_floating_point() and tensor.numel() > _LARGE for tensor in given)
        if not (self._skips_large and is_large) or func.is_view:
            result = func(*args, **kwargs)
        elif func._schema.is_mutable:
            result = args[0]
        else:
            args, kwargs = tree_map_only(Tensor, lambda tensor: _empty_like(tensor, "meta"), (args, kwargs))
            kwargs = {key: value for key, value in kwargs.items() if key != "device"}
            result = tree_map_only(Tensor, lambda tensor: _empty_like(tensor, "cpu"), func(*args, **kwargs))
        old = {tensor.untyped_storage().data_ptr() for tensor in given}
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            if storage.data_ptr() not in old:
                self._storages[storage.data_ptr()] = storage
        return result


def bytes_kept(model: Any, batch: dict[str, Any], *, mixed: bool, skips_large: bool = False) -> int:
    """All that a step's forward pass allocates and its loss keeps alive. `mixed` is bf16-mixed."""
    skip_comparison(model)
    with _Allocations(skips_large) as allocations, torch.autocast("cpu", torch.bfloat16, enabled=mixed):
        loss = model.train().training_step(batch, 0)
    kept = allocations.alive()
    del loss
    return kept


def kept_at_real_size() -> list[Kept]:
    """For a mean batch, and one four times as large."""
    with tempfile.TemporaryDirectory() as folder, quietly():
        single_turn.write_assets(Path(folder))
        return _kept_at_real_size(Path(folder))


def _kept_at_real_size(folder: Path) -> list[Kept]:
    config = single_turn.recipe_at(folder, width=single_turn.REAL_WIDTH, layers=single_turn.REAL_LAYERS).model
    config.cfg_unconditional_prob = config.dropout_text_input_prob = config.phoneme_corruption_batch_prob = 0.0
    with _Allocations(skips_large=True):
        model = OffloadedEasyMagpieTTSModel(config).cpu()
    slots: list[int] = []
    model.decoder.norm.register_forward_hook(lambda _, __, output: slots.append(output.shape[:2].numel()))

    def kept(batch: dict[str, Any], recompute: bool | str, budget: str | None) -> int:
        with open_dict(model.cfg):
            model.cfg.recompute, model.cfg.activation_budget = recompute, budget
        return bytes_kept(model, batch, mixed=True, skips_large=True)

    results = []
    for name, rows in (("The mean", _MEAN_ROWS), ("Four times the mean", 4 * _MEAN_ROWS)):
        batch = single_turn.ragged_batch(model, rows, frames=_FRAMES, context_frames=_CONTEXT_FRAMES, shortest=0.92)
        whole, bounded = kept(batch, False, None), kept(batch, "auto", BUDGET)
        results.append(Kept(name, slots[-1], whole, bounded))
    return results


def describe(results: list[Kept]) -> str:
    header = ("Batch", "Decoder slots", "Kept with recompute: false", f"With activation_budget: {BUDGET}")
    rows = (
        (each.batch, f"{each.slots:,}", format_bytes(each.without_recomputing), format_bytes(each.under_budget))
        for each in results
    )
    return (
        f"Bytes kept for the backward pass at width {single_turn.REAL_WIDTH} and {single_turn.REAL_LAYERS} layers, in "
        f"bf16-mixed with 4% padding. They are counted on a CPU, with the arithmetic left out.\n\n{table(header, rows)}"
    )


def _empty_like(tensor: Tensor, device: str) -> Tensor:
    """Pages that are never written take no memory."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
