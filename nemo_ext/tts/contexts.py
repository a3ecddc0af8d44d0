"""Batches whose rows have their contexts as codes, as audio, or not at all. NeMo's datasets want one kind a batch."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from lhotse.cut import Cut
from lhotse.dataset import IterableDatasetWrapper
from lhotse.utils import fastcopy
from torch.utils.data import DataLoader

from nemo_ext.errors import InputError
from nemo_ext.tts.batches import UNCACHED_CONTEXT
from nemo_ext.tts.stock import MagpieTTSLhotseDataset


class MixedContextDataset(MagpieTTSLhotseDataset):
    """NeMo's dataset, which loads a batch with both cached and raw contexts in two calls.

    The raw contexts of such a batch are `uncached_context_audio`, `[rows, samples]`, with `..._lens` and `..._rows`.
    """

    def __getitem__(self, cuts: Iterable[Cut]) -> dict[str, Any]:
        utterances = list(cuts)
        if not self.load_cached_codes_if_available:
            return super().__getitem__(utterances)
        utterances = _with_targets_of_one_kind(utterances)
        raw = [
            row
            for row, cut in enumerate(utterances)
            if cut.has_custom("context_audio") and not cut.has_custom("context_codes")
        ]
        if len(raw) in (0, len(utterances)):
            return super().__getitem__(utterances)
        uncached = super().__getitem__([utterances[row] for row in raw])
        for row in raw:
            utterances[row] = _without(utterances[row], "context_audio")
        return super().__getitem__(utterances) | _as_uncached(uncached, raw)


def let_loader_mix_contexts(loader: DataLoader[Any]) -> None:
    """Change the class of the dataset that stock built, so that it keeps whatever arguments this NeMo gives it."""
    dataset = loader.dataset.dataset if isinstance(loader.dataset, IterableDatasetWrapper) else loader.dataset
    if type(dataset) is MagpieTTSLhotseDataset:
        dataset.__class__ = MixedContextDataset


def let_manifest_dataset_mix_contexts(dataset: Any) -> None:
    dataset.collate_fn = functools.partial(_collate_mixed, dataset)


def _collate_mixed(dataset: Any, examples: list[dict[str, Any]]) -> dict[str, Any]:
    collate = functools.partial(type(dataset).collate_fn, dataset)
    raw = [row for row, example in enumerate(examples) if "context_audio" in example]
    if len(raw) in (0, len(examples)):
        return collate(examples)
    uncached, examples = collate([examples[row] for row in raw]), list(examples)
    empty = torch.zeros(dataset.num_audio_codebooks, 0, dtype=torch.int32)
    for row in raw:
        examples[row] = examples[row] | {"context_audio_codes": empty, "context_audio_codes_len": 0}
        del examples[row]["context_audio"]
    return collate(examples) | _as_uncached(uncached, raw)


def _as_uncached(batch: dict[str, Any], rows: list[int]) -> dict[str, Any]:
    return {
        UNCACHED_CONTEXT: batch["context_audio"],
        f"{UNCACHED_CONTEXT}_lens": batch["context_audio_lens"],
        f"{UNCACHED_CONTEXT}_rows": torch.tensor(rows),
    }


def _with_targets_of_one_kind(cuts: list[Cut]) -> list[Cut]:
    """A batch holds codes for all of its rows or for none."""
    if all(cut.has_custom("target_codes") for cut in cuts):
        return cuts
    for cut in cuts:
        if not cut.has_custom("target_audio"):
            raise InputError(
                f"cut {cut.id} has no target_audio, and is in a batch that is not all cached. Run "
                "`nemo-ext cache-codes` on the rest of the data, or give every cut its target_audio."
            )
    return [_without(cut, "target_codes") for cut in cuts]


def _without(cut: Cut, field: str) -> Cut:
    return fastcopy(cut, custom={key: value for key, value in cut.custom.items() if key != field})
