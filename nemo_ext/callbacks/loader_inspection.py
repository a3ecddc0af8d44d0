"""What NeMo's loaders reveal about their data."""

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


def lhotse_parts(loader: Any) -> tuple[Any, Any] | None:
    """The dataset and the sampler of a lhotse loader, map-style or iterable; None for another kind."""
    dataset = getattr(loader, "dataset", None)
    if isinstance(dataset, IterableDatasetWrapper):
        return dataset.dataset, dataset.sampler
    return (dataset, loader.sampler) if isinstance(getattr(loader, "sampler", None), CutSampler) else None


def durations_of(dataset: Any) -> NDArray[np.float64] | None:
    """The manifest's seconds for each index, `[utterances]`; None if the dataset does not keep them all."""
    if isinstance(dataset, Subset):
        whole = durations_of(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices, dtype=np.int64)]
    if isinstance(dataset, ConcatDataset):
        parts = [part for member in dataset.datasets if (part := durations_of(member)) is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    if hasattr(dataset, "data_samples"):  # Text to speech.
        seconds = (getattr(sample, "manifest_entry", {}).get("duration") for sample in dataset.data_samples)
    else:
        collection = getattr(getattr(dataset, "manifest_processor", dataset), "collection", ())
        seconds = (getattr(sample, "duration", None) for sample in collection)
    durations = np.fromiter((np.nan if value is None else value for value in seconds), dtype=np.float64)
    return durations if len(durations) == len(dataset) and not np.isnan(durations).any() else None


def batch_size_of(loader: DataLoader) -> int | None:
    """None if each item of the dataset is a whole batch."""
    if isinstance(loader.sampler, SemiSortBatchSampler):
        return loader.sampler.micro_batch_size
    return getattr(loader.batch_sampler, "batch_size", None)


def why_not_a_plain_loader(loader: Any) -> str | None:
    """Why `loader` cannot be built again from its dataset and options, if it cannot."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return f"{type(loader).__name__} does not iterate as a torch DataLoader does"
    return None


def why_not_each_index_once(loader: DataLoader) -> str | None:
    """Why another order of the whole dataset could not replace this loader's sampling, if it could not."""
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
