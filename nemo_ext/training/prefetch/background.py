"""A thread that runs tasks in turn, and that nobody has to wait for."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")


class Background(threading.Thread):
    """Unlike a `ThreadPoolExecutor`, it does not hold up the interpreter's exit while a task is stalled.

    Args:
        subject: what its tasks use; see `wait_for_leftovers`.
    """

    def __init__(self, name: str, subject: object) -> None:
        super().__init__(name=name, daemon=True)
        self._subject = id(subject)
        self._is_dismissed = False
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

    def dismiss(self) -> None:
        """Let the thread end after the tasks that it has."""
        self._is_dismissed = True
        self._tasks.put(None)

    @classmethod
    def wait_for_leftovers(cls, subject: object) -> None:
        """Wait until no dismissed thread still uses `subject`."""
        for thread in threading.enumerate():
            if isinstance(thread, cls) and thread._is_dismissed and thread._subject == id(subject):
                thread.join()

    def run(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """A method of its own, so that the idle thread holds no result."""
        if (item := self._tasks.get()) is None:
            return False
        future, task = item
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
        return True
