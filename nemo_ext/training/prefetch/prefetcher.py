"""Taking batches from a loader, and copying them to the device, while the training thread computes."""

import copy
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from nemo_ext.checks import check_whole
from nemo_ext.errors import InputError
from nemo_ext.training.loader_wrapper import LoaderWrapper
from nemo_ext.training.prefetch.background import Background
from nemo_ext.training.prefetch.prefetch_pass import PrefetchPass


class Prefetcher(LoaderWrapper):
    """Yields the batches of `loader`, in order, with their tensors on `device`.

    With workers, a background thread takes each batch from them and copies it. Without, loading stays on the calling
    thread, because the dataset shares its random generators, and only the copy is in the background.
    Other attributes are the loader's. Starting a pass ends the one before.

    Args:
        loader: a DataLoader, or any other iterable of batches.
        device: where the tensors go.
        depth: the most batches taken from the loader and not yet yielded.

    Example:
        for batch in Prefetcher(loader, "cuda"):
            step(batch)
    """

    _device = torch.device("cpu")
    _depth = 2
    # Set by a caller that will stop early, and asked at a pass's first batch. Later ones are read only on demand.
    _expected_batches: Callable[[], float] | None = None
    # Set for a trainer, whose other callbacks may look into the loader while a pass is under way.
    _is_shared = False
    _passes: "Iterable[PrefetchPass]" = ()

    def __new__(cls, loader: Iterable[Any] = (), *args: Any, **kwargs: Any) -> "Prefetcher":
        # Lightning tells a stateful loader by its methods, so only the wrapper of one may have them.
        stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        return super().__new__(_StatefulPrefetcher if stateful and cls is Prefetcher else cls)

    def __init__(self, loader: Iterable[Any], device: torch.device | str | int, depth: int = 2) -> None:
        check_whole("depth", depth, least=1)
        super().__init__(loader)
        self._depth = depth
        self._device = torch.device(device)
        if self._device.type == "cuda":
            if not torch.cuda.is_available():
                raise InputError(f"device={device!r}, but torch sees no CUDA device; use device='cpu'.")
            if self._device.index is None:  # The current device is per thread, so settle it on this one.
                self._device = torch.device("cuda", torch.cuda.current_device())

    def __iter__(self) -> Iterator[Any]:
        if self._is_shared:
            for earlier in list(self._passes):
                earlier.make_way()
        else:
            self.close()
        Background.wait_for_leftovers(self.loader)  # Passes may share a sampler, or persistent workers.
        started = PrefetchPass(self, iter(self.loader))
        self._passes = weakref.WeakSet([*self._passes, started])
        return started

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_passes": ()}

    def close(self) -> None:
        """End the current pass and its thread. Dropping the iterator does the same."""
        for each in list(self._passes):
            each.close()

    @property
    def _has_workers(self) -> bool:
        return getattr(self.loader, "num_workers", 0) > 0

    def _batches_to_read(self) -> float:
        if not self._has_workers and self._device.type == "cpu":
            return 0  # Nothing could overlap, and reading ahead would only reorder random draws.
        return math.inf if self._expected_batches is None else self._expected_batches()

    def _position_reader(self) -> Callable[[], Any]:
        return lambda: None

    def _consumed(self, position: Any) -> None:
        """Told where the loader stood just after the batch now being yielded."""


class _StatefulPrefetcher(Prefetcher):
    _position: Any = None

    def state_dict(self) -> Any:
        """The loader's state after the last batch yielded, whatever has been read ahead."""
        return self.loader.state_dict() if self._position is None else copy.deepcopy(self._position)

    def load_state_dict(self, state: Any) -> None:
        self.close()
        Background.wait_for_leftovers(self.loader)
        self._position = None
        self.loader.load_state_dict(state)

    def _position_reader(self) -> Callable[[], Any]:
        loader = self.loader
        return lambda: copy.deepcopy(loader.state_dict())

    def _consumed(self, position: Any) -> None:
        self._position = position
