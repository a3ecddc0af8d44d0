"""An executor with one daemon thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")


class DaemonExecutor(threading.Thread):
    """Runs tasks in order. Unlike a `ThreadPoolExecutor`, it lets the interpreter exit while a task is stalled.

    Args:
        resource: the object that its tasks use, such as a loader. `join_stragglers` finds the thread by it.
    """

    def __init__(self, name: str, resource: object) -> None:
        super().__init__(name=name, daemon=True)
        self._resource_id = id(resource)
        self._is_shut_down = False
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()

    @property
    def has_started(self) -> bool:
        return self.ident is not None

    def submit(self, task: Callable[[], Result]) -> Future[Result]:
        if not self.has_started:
            self.start()
        future: Future[Result] = Future()
        self._tasks.put((future, task))
        return future

    def shutdown(self) -> None:
        """Let the thread end after its queued tasks. Does not wait."""
        self._is_shut_down = True
        self._tasks.put(None)

    @classmethod
    def join_stragglers(cls, resource: object) -> None:
        """Wait for the executors that were shut down while a task of theirs still used `resource`."""
        for thread in threading.enumerate():
            if isinstance(thread, cls) and thread._is_shut_down and thread._resource_id == id(resource):
                thread.join()

    def run(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """A separate method, so that the last result is freed while the thread waits for the next task."""
        if (item := self._tasks.get()) is None:
            return False
        future, task = item
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
        return True
