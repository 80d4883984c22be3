"""Downloads that run beside another, and are reported one after the other.

A worker's progress waits in a queue until its result is asked for. So a program's callback is called only in
its own thread, a terminal draws one bar at a time, and Ctrl-C arrives where it always did.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from ..progress import Advance, Progress
from .workspace import Workspace

T = TypeVar("T")
_POLL_S = 0.2  # Windows does not interrupt a wait at Ctrl-C
# A worker stops at its next block. One whose host is silent is left to its timeout.
_STOP_WAIT_S = 1


class _CancelledError(BaseException):
    """Unwinds a worker, past any handler that would try again."""


class _Queued(Progress):
    """Takes a worker's reports, for `replay` to make in another thread."""

    def __init__(self, shown: Progress) -> None:
        self.is_cancelled = False
        self._shown = shown
        self._reports: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._open_tasks = ExitStack()

    def say(self, message: str) -> None:
        self._reports.put(lambda: self._shown.say(message))

    @contextmanager
    def task(self, title: str, *, in_bytes: bool = False) -> Iterator[Advance]:
        scope = ExitStack()
        shown: list[Advance] = []

        def begin() -> None:
            self._open_tasks.push(scope)
            shown.append(scope.enter_context(self._shown.task(title, in_bytes=in_bytes)))

        def advance(done: int, total: int) -> None:
            self._stop_if_cancelled()
            self._reports.put(lambda: shown[0](done, total))

        self._stop_if_cancelled()
        self._reports.put(begin)
        try:
            yield advance
        except BaseException as error:
            # A task that failed must not be shown as finished.
            self._reports.put(partial(scope.__exit__, type(error), error, None))
            raise
        self._reports.put(scope.close)

    def _stop_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise _CancelledError

    def end(self) -> None:
        self._reports.put(None)

    def replay(self) -> None:
        """Makes the reports so far, and those to come, until the worker has ended."""
        with self._open_tasks:
            while True:
                try:
                    report = self._reports.get(timeout=_POLL_S)
                except Empty:
                    continue
                if report is None:
                    return
                report()


class Job(Generic[T]):
    """Work that may be started early. If it was not, it is done when its result is asked for."""

    def __init__(self, work: Callable[[Workspace], T], workspace: Workspace) -> None:
        self._work, self._workspace = work, workspace
        self._progress = _Queued(workspace.progress)
        self._thread: threading.Thread | None = None
        self._future: Future[T] = Future()

    def start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()

    def _run(self) -> None:
        try:
            self._future.set_result(self._work(replace(self._workspace, progress=self._progress)))
        except BaseException as error:
            self._future.set_exception(error)
        finally:
            self._progress.end()

    def wait(self) -> None:
        """Shows a started job's progress until it has ended. Its failure is left for `result`."""
        if self._thread:
            self._progress.replay()
            self._progress.end()  # for the next caller

    def result(self) -> T:
        if self._thread is None:
            return self._work(self._workspace)
        self.wait()
        return self._future.result()

    def cancel(self) -> None:
        self._progress.is_cancelled = True
        if self._thread:
            self._thread.join(_STOP_WAIT_S)


class _Starting(Progress):
    def __init__(self, shown: Progress, jobs: tuple[Job[Any], ...]) -> None:
        self._shown, self._jobs = shown, jobs

    def say(self, message: str) -> None:
        self._shown.say(message)

    @contextmanager
    def task(self, title: str, *, in_bytes: bool = False) -> Iterator[Advance]:
        with self._shown.task(title, in_bytes=in_bytes) as advance:
            if in_bytes:
                for job in self._jobs:
                    job.start()
            yield advance


@contextmanager
def side_by_side(workspace: Workspace, *jobs: Job[Any]) -> Iterator[Workspace]:
    """A workspace whose first download starts the jobs, so that a file that is not there costs no others.

    A job that is still running when the block ends is stopped. The next run continues its download.
    """
    try:
        yield replace(workspace, progress=_Starting(workspace.progress, jobs))
    finally:
        for job in jobs:
            job.cancel()
