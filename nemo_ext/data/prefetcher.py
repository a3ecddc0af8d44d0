"""Taking batches from a loader, and copying them to the device, while the training thread computes."""

import copy
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from nemo_ext.checks import check_whole
from nemo_ext.data.loader_wrapper import LoaderWrapper
from nemo_ext.data.transfer import Transfer
from nemo_ext.errors import InputError

_END = object()
_THREAD_NAME = "nemo_ext-prefetch"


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
    # Set by a caller that will stop early: later batches are read only when asked for.
    _expected_batches: Callable[[], float] | None = None
    _current: "weakref.ref[_PrefetchingIterator] | None" = None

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
        self.close()
        source = iter(self.loader)
        has_workers = getattr(self.loader, "num_workers", 0) > 0
        expected_batches = math.inf if self._expected_batches is None else self._expected_batches()
        if not has_workers and self._device.type == "cpu":
            expected_batches = 0  # Nothing could overlap, and reading ahead would only reorder random draws.
        started = _PrefetchingIterator(self, source, has_workers, expected_batches)
        self._current = weakref.ref(started)
        return started

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_current": None}

    def close(self) -> None:
        """End the current pass and its thread. Dropping the iterator does the same."""
        current = None if self._current is None else self._current()
        if current is not None:
            current.close()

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
        self._position = None
        self.loader.load_state_dict(state)

    def _position_reader(self) -> Callable[[], Any]:
        loader = self.loader
        return lambda: copy.deepcopy(loader.state_dict())

    def _consumed(self, position: Any) -> None:
        self._position = position


class _Reader:
    """What the background thread holds. It must not refer to the pass, or an abandoned pass would never be freed."""

    def __init__(self, source: Iterator[Any], position: Callable[[], Any], device: torch.device) -> None:
        self._source: Iterator[Any] | None = source
        self._position = position
        self._device = device

    def load(self) -> tuple[Any, Any]:
        # Taken out meanwhile, so that a source that has ended or failed is not asked again and frees its workers.
        source, self._source = self._source, None
        batch = _END if source is None else next(source, _END)
        if batch is _END:
            return _END, None
        self._source = source
        return batch, self._position()

    def copy(self, batch: Any, position: Any) -> tuple[Transfer, Any]:
        return Transfer.start(batch, self._device), position

    def load_and_copy(self) -> tuple[Transfer, Any]:
        return self.copy(*self.load())

    def release(self) -> None:
        self._source = None


class _PrefetchingIterator(Iterator[Any]):
    """One pass over the loader."""

    def __init__(self, owner: Prefetcher, source: Iterator[Any], has_workers: bool, expected_batches: float) -> None:
        position = owner._position_reader()
        owner._consumed(position())
        self._owner = owner
        self._has_workers = has_workers
        self._expected_batches = expected_batches
        self._requested = 0
        self._exhausted = False
        self._reader = _Reader(source, position, owner._device)
        self._pending: deque[Future[tuple[Transfer, Any]]] = deque()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=_THREAD_NAME)
        # Workers that outlive the pass carry their random state into the next one, so the number of batches that they
        # made must not depend on timing.
        drain = bool(getattr(owner.loader, "persistent_workers", False))
        self._finalizer = weakref.finalize(self, _stop, self._thread, self._reader, self._pending, drain, os.getpid())

    def __len__(self) -> int:
        return len(self._owner)

    def __next__(self) -> Any:
        if self._exhausted:
            raise StopIteration
        if not self._finalizer.alive:
            raise RuntimeError("This pass has failed, been closed or given way to a newer one; call iter() again.")
        try:
            transfer, position = self._take()
            if transfer.batch is not _END:
                self._owner._consumed(position)
                self._read_ahead()
                return transfer.finish()
        except BaseException:
            self.close()  # The traceback keeps this object alive, so the finalizer would come too late.
            raise
        self._exhausted = True
        self.close()
        self._owner._consumed(None)
        raise StopIteration

    def close(self) -> None:
        self._finalizer()

    def _take(self) -> tuple[Transfer, Any]:
        if self._pending:
            return self._pending.popleft().result()
        self._requested += 1
        return self._reader.load_and_copy()

    def _read_ahead(self) -> None:
        while len(self._pending) < self._owner._depth and self._requested < self._expected_batches:
            self._requested += 1
            self._pending.append(self._request())

    def _request(self) -> Future[tuple[Transfer, Any]]:
        if self._has_workers:
            return self._thread.submit(self._reader.load_and_copy)
        try:
            loaded = self._reader.load()
        except Exception as error:  # Raised in its turn, after the good batches before it.
            failed: Future[tuple[Transfer, Any]] = Future()
            failed.set_exception(error)
            return failed
        return self._thread.submit(self._reader.copy, *loaded)


def _stop(thread: ThreadPoolExecutor, reader: _Reader, pending: deque[Any], drain: bool, process: int) -> None:
    if os.getpid() != process:  # A forked worker inherits the pass but not its thread.
        return
    # The garbage collector may call this on the background thread, which cannot wait for itself.
    wait = not threading.current_thread().name.startswith(_THREAD_NAME)
    thread.shutdown(wait, cancel_futures=not drain)
    pending.clear()
    reader.release()
