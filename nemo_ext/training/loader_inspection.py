"""Reading the durations, the sampler and the lhotse iterators out of NeMo's loaders."""

import bisect
import json
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
from lhotse.dataset import IterableDatasetWrapper
from lhotse.dataset.sampling.base import CutSampler
from nemo.collections.asr.parts.utils.asr_batching import SemiSortBatchSampler
from numpy.typing import NDArray
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
)

# The attributes in which lhotse's lazy iterators keep their inputs. Mixed-in noise is left out: it must stay endless.
LAZY_INPUTS = ("cuts", "iterator", "iterators", "source")


def lhotse_parts(loader: Any) -> tuple[Any, Any] | None:
    """The dataset and the sampler of a lhotse loader, map-style or iterable; None for another kind."""
    dataset = getattr(loader, "dataset", None)
    if isinstance(dataset, IterableDatasetWrapper):
        return dataset.dataset, dataset.sampler
    return (dataset, loader.sampler) if isinstance(getattr(loader, "sampler", None), CutSampler) else None


def lazy_nodes(node: Any) -> Iterator[Any]:
    """Lhotse's lazy iterators, from `node` down to the manifests."""
    if isinstance(node, (list, tuple)):
        for item in node:
            yield from lazy_nodes(item)
    elif is_lazy(node):
        yield node
        for name in LAZY_INPUTS:
            yield from lazy_nodes(vars(node).get(name))


def is_lazy(node: Any) -> bool:
    return hasattr(node, "__iter__") and hasattr(node, "__dict__")


def uses_global_rng(sampler: Any) -> bool:
    """Whether a lhotse sampler draws from Python's `random` while iterating, as with `truncate_duration`."""
    if not isinstance(sampler, CutSampler):
        return False
    if any(map(uses_global_rng, getattr(sampler, "samplers", ()))):
        return True
    for node in map(vars, lazy_nodes(getattr(sampler, "cuts", None))):
        options = getattr(node.get("fn"), "keywords", {})
        truncates = options.get("offset_type") == "random" and options.get("rng") is None
        if truncates or node.get("rng") is random or (node.get("shuffle_iters") and node.get("seed") is None):
            return True
    return False


def known_durations(dataset: Any) -> NDArray[np.float64] | None:
    """`manifest_durations`, or None unless every one is a number."""
    durations = manifest_durations(dataset)
    return None if durations is None or np.isnan(durations).any() else durations


def manifest_durations(dataset: Any) -> NDArray[np.float64] | None:
    """The manifest's seconds for each index, with NaN where it gives none; None if the dataset keeps no manifest."""
    if isinstance(dataset, Subset):
        whole = manifest_durations(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices, dtype=np.int64)]
    if isinstance(dataset, ConcatDataset):
        parts = [part for member in dataset.datasets if (part := manifest_durations(member)) is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    seconds = map(_duration, _rows(dataset))
    durations = np.fromiter((np.nan if value is None else value for value in seconds), dtype=np.float64)
    return durations if len(durations) == len(dataset) else None


def describe_duration(dataset: Any, index: int) -> str:
    """The manifest's row for `index` and the duration in it, for a message."""
    if isinstance(dataset, Subset):
        return describe_duration(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        member = bisect.bisect_right(dataset.cumulative_sizes, index)
        return describe_duration(dataset.datasets[member], index - [0, *dataset.cumulative_sizes][member])
    row = _rows(dataset)[index]
    if hasattr(row, "manifest_entry"):
        name = f"the manifest's row for {row.manifest_entry.get('audio_filepath', f'utterance {index + 1}')}"
    else:  # `id` counts the rows before NeMo's filters, through all the manifests.
        name = f"row {getattr(row, 'id', index) + 1} of the manifest ({getattr(row, 'audio_file', 'no audio file')})"
    return f"{name} has duration {json.dumps(_duration(row), default=str)}"


def _rows(dataset: Any) -> Any:
    if hasattr(dataset, "data_samples"):  # Text to speech.
        return dataset.data_samples
    return getattr(getattr(dataset, "manifest_processor", dataset), "collection", ())


def _duration(row: Any) -> Any:
    return row.manifest_entry.get("duration") if hasattr(row, "manifest_entry") else getattr(row, "duration", None)


def batch_size_of(loader: DataLoader) -> int | None:
    """The loader's batch size; None if each item of the dataset is a whole batch."""
    if isinstance(loader.sampler, SemiSortBatchSampler):
        return loader.sampler.micro_batch_size
    return getattr(loader.batch_sampler, "batch_size", None)


def unsupported_loader_reason(loader: Any) -> str | None:
    """Why `loader` cannot be built again from its dataset and options, or None."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return f"{type(loader).__name__} does not iterate as a torch DataLoader does"
    return None


def unsupported_sampler_reason(loader: DataLoader) -> str | None:
    """Why the loader may not yield each index once an epoch, or None if its sampler is safe to replace."""
    batch_sampler = loader.batch_sampler
    if batch_sampler is not None and type(batch_sampler) is not BatchSampler:
        return f"its {type(batch_sampler).__name__} forms batches by its own rule"
    sampler = sampler_of(loader)
    if type(sampler) is RandomSampler:
        plain = not sampler.replacement and len(sampler) == len(sampler.data_source)
    else:
        plain = type(sampler) in (SequentialSampler, DistributedSampler, SemiSortBatchSampler)
    return None if plain else f"its {type(sampler).__name__} may repeat or leave out utterances"


def sampler_of(loader: DataLoader) -> Any:
    return getattr(loader.batch_sampler, "sampler", loader.sampler)
