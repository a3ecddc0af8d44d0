"""Taking batches from a loader, and copying them to the device, while the training thread computes."""

import copy
import functools
import math
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import torch
from torch import distributed

from nemo_ext.checks import check_whole
from nemo_ext.errors import InputError
from nemo_ext.training.loader_wrapper import LoaderWrapper
from nemo_ext.training.prefetch.executor import DaemonExecutor
from nemo_ext.training.prefetch.transfer import Transfer, move_objects

_END = object()
_THREAD_NAME = "nemo_ext-prefetch"
# How long closing a pass waits for the batch being loaded. After that the thread is left to finish by itself.
_CLOSE_TIMEOUT_SECONDS = 1.0

# A batch on its way to the device, and the loader's state just after it.
_Fetched = tuple[Transfer, Any]


class Prefetcher(LoaderWrapper):
    """Yields the batches of `loader`, in order, with their tensors on `device`.

    It moves the tensors in tuples, lists, mappings and dataclasses. An object with its own `to` is moved by that.
    Other attributes are the loader's.

    With workers, a background thread takes each batch from them and copies it. The sampler then advances on that
    thread, so it needs a generator of its own, or must make its global draws at the start, as torch's samplers do.
    Without workers, only the copy is in the background. On a GPU the batches are still loaded early, so a dataset that
    shares a random generator with the model gets other numbers.

    A `break`, `close()` or a new pass drops up to `depth` batches. That matters only to persistent workers, and to a
    stream that goes on in the next pass.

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
    # Set by the callback: how many batches the pass will use. Any beyond those are loaded only on demand.
    _read_limit: Callable[[], float] | None = None
    # Set by the callback. Other callbacks may then call `iter` during a pass, which must not end that pass.
    _under_trainer = False
    _may_read_ahead = True
    _passes: "Iterable[_PrefetchIterator]" = ()

    def __new__(cls, loader: Iterable[Any] = (), *args: Any, **kwargs: Any) -> "Prefetcher":
        # Lightning recognises a stateful loader by these methods, so only the wrapper of one may have them.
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
            if self._device.index is None:  # The current device is per thread, so resolve it on this one.
                self._device = torch.device("cuda", torch.cuda.current_device())

    def __iter__(self) -> Iterator[Any]:
        if self._under_trainer:
            for earlier in list(self._passes):
                earlier.pause()
        else:
            self.close()
        DaemonExecutor.join_stragglers(self.loader)  # Passes may share a sampler, or persistent workers.
        started = _PrefetchIterator(self, iter(self.loader))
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

    def _max_batches(self) -> float:
        """How far into a pass to read ahead."""
        if not self._may_read_ahead:
            return 0
        if not self._has_workers and self._device.type == "cpu":
            return 0  # Nothing could overlap, and reading ahead would only reorder random draws.
        return math.inf if self._read_limit is None else self._read_limit()

    def _state_reader(self) -> Callable[[], Any]:
        """A function that takes a snapshot of the loader's state. It is called after each batch is loaded."""
        return lambda: None

    def _record_state(self, state: Any) -> None:
        """Called with the snapshot that belongs to the batch now being yielded."""


class _StatefulPrefetcher(Prefetcher):
    """The `Prefetcher` of a loader that has a `state_dict`. Users' pickles hold this name."""

    _position: Any = None  # The loader's state after the last batch yielded.

    def __iter__(self) -> Iterator[Any]:
        if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
            self._may_read_ahead = False
            warnings.warn(
                f"Prefetching does not read ahead of {type(self.loader).__name__} on several ranks. It would have to "
                "call the loader's state_dict after every batch, which can hang if that call is a collective.",
                stacklevel=2,
            )
        return super().__iter__()

    def state_dict(self) -> Any:
        """The loader's state after the last batch yielded, whatever has been read ahead."""
        return self.loader.state_dict() if self._position is None else copy.deepcopy(self._position)

    def load_state_dict(self, state: Any) -> None:
        self.close()
        DaemonExecutor.join_stragglers(self.loader)
        self._position = None
        self.loader.load_state_dict(state)

    def _state_reader(self) -> Callable[[], Any]:
        if not self._may_read_ahead:  # The loader's own state is then right.
            return lambda: None
        loader = self.loader
        return lambda: copy.deepcopy(loader.state_dict())

    def _record_state(self, state: Any) -> None:
        self._position = state


class _PrefetchIterator(Iterator[Any]):
    """One pass of a `Prefetcher` over its loader."""

    def __init__(self, owner: Prefetcher, source: Iterator[Any]) -> None:
        read_state = owner._state_reader()
        owner._record_state(read_state())
        self._owner = owner
        self._max_batches = 0.0
        self._requested = 0
        self._exhausted = False
        self._reader = _Reader(source, read_state, owner._device)
        self._pending: deque[Future[_Fetched]] = deque()
        self._executor = DaemonExecutor(_THREAD_NAME, owner.loader)
        self._persistent = bool(getattr(owner.loader, "persistent_workers", False))
        self._finalizer = weakref.finalize(
            self, _stop, self._executor, self._reader, self._pending, self._persistent, os.getpid()
        )

    def __len__(self) -> int:
        return len(self._owner)

    def __next__(self) -> Any:
        if self._exhausted:
            raise StopIteration
        if not self._finalizer.alive:
            raise RuntimeError("This pass has failed, been closed or been replaced by a newer one; call iter() again.")
        try:
            if not self._requested:
                self._max_batches = self._owner._max_batches()
            transfer, state = self._take()
            if transfer.batch is not _END:
                self._owner._record_state(state)
                self._read_ahead()
                batch = transfer.finish()
                # Lightning itself moves the objects that have a `to` of their own.
                return batch if self._owner._under_trainer else move_objects(batch, self._owner._device)
        except BaseException:
            self.close()  # The traceback keeps this object alive, so the finalizer would come too late.
            raise
        self._exhausted = True
        self.close()
        self._owner._record_state(None)
        raise StopIteration

    def close(self) -> None:
        self._finalizer()

    def pause(self) -> None:
        """Finish the background work, so that another pass can start. This one stays usable, as a DataLoader's does."""
        wait(self._pending)
        if self._persistent:  # Such a loader has one iterator. The new pass restarts it, and drops its queued batches.
            self._pending.clear()

    def _take(self) -> _Fetched:
        if self._pending:
            return self._pending.popleft().result()
        self._requested += 1
        return self._reader.load_and_copy()

    def _read_ahead(self) -> None:
        if self._owner._under_trainer and self._requested == 1:  # A callback may only be peeking at the first batch.
            return
        while len(self._pending) < self._owner._depth and self._requested < self._max_batches:
            self._requested += 1
            self._pending.append(self._request())

    def _request(self) -> Future[_Fetched]:
        if not self._executor.has_started and self._owner._device.type != "cpu":
            # Limit the background thread to one OpenMP thread, as torch limits its own pinning thread. A thread adopts
            # the latest setting when it first computes, so make the calling thread adopt its own count first.
            torch.get_num_threads()
            self._executor.submit(functools.partial(torch.set_num_threads, 1))
        if self._owner._has_workers:
            return self._executor.submit(self._reader.load_and_copy)
        try:
            loaded = self._reader.load()
        except Exception as error:  # Raise it later, after the good batches before it.
            failed: Future[_Fetched] = Future()
            failed.set_exception(error)
            return failed
        return self._executor.submit(functools.partial(self._reader.copy, *loaded))


class _Reader:
    """The background thread's work. It must not refer to the iterator, or an abandoned one would never be freed."""

    def __init__(self, source: Iterator[Any], read_state: Callable[[], Any], device: torch.device) -> None:
        self._source: Iterator[Any] | None = source
        self._read_state = read_state
        self._device = device

    def load(self) -> tuple[Any, Any]:
        # The source is put back only on success. One that has ended or failed is dropped, which frees its workers.
        source, self._source = self._source, None
        batch = _END if source is None else next(source, _END)
        if batch is _END:
            return _END, None
        self._source = source
        return batch, self._read_state()

    def copy(self, batch: Any, state: Any) -> _Fetched:
        return Transfer.start(batch, self._device), state

    def load_and_copy(self) -> _Fetched:
        return self.copy(*self.load())

    def release(self) -> None:
        self._source = None


def _stop(executor: DaemonExecutor, reader: _Reader, pending: deque[Future[Any]], persistent: bool, pid: int) -> None:
    """End a pass: drop its queued batches, stop its thread and free the loader's iterator."""
    if os.getpid() != pid:  # A forked worker inherits the iterator but not its thread.
        return
    # Persistent workers carry their random state into the next pass. Their requests are left to finish, so that the
    # number of batches that they make does not depend on timing.
    if not persistent:
        for future in reversed(pending):
            future.cancel()
    pending.clear()
    if not executor.has_started:
        reader.release()
        return
    # The garbage collector may call this on the background thread, which cannot wait for itself.
    can_wait = threading.current_thread() is not executor
    is_idle = False
    try:
        is_idle = can_wait and not wait([executor.submit(lambda: None)], _CLOSE_TIMEOUT_SECONDS).not_done
    finally:
        if not is_idle:
            executor.submit(reader.release)
        executor.shutdown()
    if is_idle:
        executor.join()
        reader.release()
