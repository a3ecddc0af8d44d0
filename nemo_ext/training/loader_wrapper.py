"""Wrapping a DataLoader, and building one again with another sampler."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset

_WORKER_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


class LoaderWrapper:
    """Changes how a loader is iterated, and leaves its other attributes reachable.

    Writes reach the loader too: Lightning sets `worker_init_fn` on whatever it is given, to seed the workers.
    An attribute that a subclass declares on the class, with a default, stays on the wrapper.
    """

    loader: Any = None

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Or copy and pickle would use the loader's `__deepcopy__` and the like.
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(type(self), name) and hasattr(self.loader, name):
            setattr(self.loader, name, value)
        else:
            super().__setattr__(name, value)


def rebuild_loader(loader: DataLoader, dataset: Dataset | None = None, **sampling: Any) -> DataLoader:
    """A DataLoader with the workers and collation of `loader`. `sampling` holds DataLoader's sampler arguments."""
    options = {name: getattr(loader, name) for name in _WORKER_OPTIONS}
    return DataLoader(loader.dataset if dataset is None else dataset, **options, **sampling)
