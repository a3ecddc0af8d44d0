"""One pass of a `Prefetcher` over its loader."""

import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

import torch

from nemo_ext.training.prefetch.background import Background
from nemo_ext.training.prefetch.transfer import Transfer, move_objects

if TYPE_CHECKING:
    from nemo_ext.training.prefetch.prefetcher import Prefetcher

_END = object()
_THREAD_NAME = "nemo_ext-prefetch"
# How long the end of a pass waits for a batch that nobody wants. After that the thread is left to end alone.
_PATIENCE_SECONDS = 1.0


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


class PrefetchPass(Iterator[Any]):
    def __init__(self, owner: "Prefetcher", source: Iterator[Any]) -> None:
        position = owner._position_reader()
        owner._consumed(position())
        self._owner = owner
        self._batches_to_read = 0.0
        self._requested = 0
        self._exhausted = False
        self._reader = _Reader(source, position, owner._device)
        self._pending: deque[Future[tuple[Transfer, Any]]] = deque()
        self._thread = Background(_THREAD_NAME, owner.loader)
        self._persistent = bool(getattr(owner.loader, "persistent_workers", False))
        self._finalizer = weakref.finalize(
            self, _stop, self._thread, self._reader, self._pending, self._persistent, os.getpid()
        )

    def __len__(self) -> int:
        return len(self._owner)

    def __next__(self) -> Any:
        if self._exhausted:
            raise StopIteration
        if not self._finalizer.alive:
            raise RuntimeError("This pass has failed, been closed or given way to a newer one; call iter() again.")
        try:
            if not self._requested:
                self._batches_to_read = self._owner._batches_to_read()
            transfer, position = self._take()
            if transfer.batch is not _END:
                self._owner._consumed(position)
                self._read_ahead()
                batch = transfer.finish()  # Under a trainer, Lightning moves what is left.
                return batch if self._owner._is_shared else move_objects(batch, self._owner._device)
        except BaseException:
            self.close()  # The traceback keeps this object alive, so the finalizer would come too late.
            raise
        self._exhausted = True
        self.close()
        self._owner._consumed(None)
        raise StopIteration

    def close(self) -> None:
        self._finalizer()

    def make_way(self) -> None:
        """Let another pass start, and stay usable as the loader's own iterator would."""
        wait(self._pending)
        if self._persistent:  # The loader has one iterator, which starts again and drops what was under way.
            self._pending.clear()

    def _take(self) -> tuple[Transfer, Any]:
        if self._pending:
            return self._pending.popleft().result()
        self._requested += 1
        return self._reader.load_and_copy()

    def _read_ahead(self) -> None:
        if self._owner._is_shared and self._requested == 1:  # It may be only a look at one batch.
            return
        while len(self._pending) < self._owner._depth and self._requested < self._batches_to_read:
            self._requested += 1
            self._pending.append(self._request())

    def _request(self) -> Future[tuple[Transfer, Any]]:
        if not self._thread.has_started and self._owner._device.type != "cpu":
            # As in torch's own pinning thread: the copy into pinned memory would take a whole OpenMP team.
            # Threads adopt the latest count when they first compute, so this one settles its own beforehand.
            torch.get_num_threads()
            self._thread.submit(functools.partial(torch.set_num_threads, 1))
        if self._owner._has_workers:
            return self._thread.submit(self._reader.load_and_copy)
        try:
            loaded = self._reader.load()
        except Exception as error:  # Raised in its turn, after the good batches before it.
            failed: Future[tuple[Transfer, Any]] = Future()
            failed.set_exception(error)
            return failed
        return self._thread.submit(functools.partial(self._reader.copy, *loaded))


def _stop(thread: Background, reader: _Reader, pending: deque[Future[Any]], persistent: bool, process: int) -> None:
    if os.getpid() != process:  # A forked worker inherits the pass but not its thread.
        return
    # Workers that outlive the pass carry their random state into the next one, so the number of batches that they
    # made must not depend on timing.
    if not persistent:
        for future in reversed(pending):
            future.cancel()
    pending.clear()
    if not thread.has_started:
        reader.release()
        return
    # The garbage collector may call this on the background thread, which cannot wait for itself.
    can_wait = threading.current_thread() is not thread
    is_idle = False
    try:
        is_idle = can_wait and not wait([thread.submit(lambda: None)], _PATIENCE_SECONDS).not_done
    finally:
        if not is_idle:
            thread.submit(reader.release)
        thread.dismiss()
    if is_idle:
        thread.join()
        reader.release()
