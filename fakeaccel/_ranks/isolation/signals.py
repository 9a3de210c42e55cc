"""Signal handlers of in-process ranks. Python lets only the main thread set one, and a rank is not that."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import queue
import signal
import threading
from collections.abc import Callable
from typing import Any

from fakeaccel._ranks.scheduler import Job, here
from fakeaccel._registry import Changes, Scope, patch


class Requests(queue.SimpleQueue[Callable[[], None]]):
    """The handlers that a job's ranks have asked for."""

    def serve(self) -> None:
        """Set them. The caller of `spawn` does, as it watches the ranks."""
        while not self.empty():
            self.get()()


class _Relay:
    """Stands in for `signal.signal`. A signal reaches the handler of every rank, on the main thread."""

    def __init__(self) -> None:
        self.set_handler, self.get_handler = signal.signal, signal.getsignal
        self.handlers: dict[int, dict[int, Any]] = {}  # by signal, and then by rank
        self.earlier: dict[int, Any] = {}

    def __call__(self, number: int, handler: Any) -> Any:
        if (task := here.task) is None or not task.takes_turns:
            return self.set_handler(number, handler)
        if number not in self.earlier:
            installed: concurrent.futures.Future[None] = concurrent.futures.Future()
            (done := threading.Lock()).acquire()  # a bare lock, so that this rank keeps its turn
            installed.add_done_callback(lambda _: done.release())
            task.rank.job.parts[Requests].put(functools.partial(self._install, number, installed))
            while not done.acquire(timeout=0.05):
                task.rank.job.check(task)
            installed.result()
        handlers = self.handlers[number]
        previous, handlers[task.rank.number] = handlers.get(task.rank.number, self.earlier[number]), handler
        return previous

    def getsignal(self, number: int) -> Any:
        if (task := here.task) is None or number not in self.earlier:
            return self.get_handler(number)
        return self.handlers[number].get(task.rank.number, self.earlier[number])

    def _install(self, number: int, installed: concurrent.futures.Future[None]) -> None:
        try:
            self.earlier[number], self.handlers[number] = self.set_handler(number, self._deliver), {}
        except (ValueError, OSError) as error:
            installed.set_exception(error)
        else:
            installed.set_result(None)

    def _deliver(self, number: int, frame: Any) -> None:
        handlers = list(self.handlers[number].values())
        with contextlib.ExitStack() as stack:  # one that raises must not keep the signal from the others
            if signal.SIG_DFL in handlers:
                stack.callback(signal.raise_signal, number)
                stack.callback(self.set_handler, number, signal.SIG_DFL)
            for handler in filter(callable, reversed(handlers)):
                stack.callback(handler, number, frame)


@patch("signal", "Only the main thread may set a handler, and a rank is not that.", scope=Scope.JOB)
def signals_of_each_rank(module: Any, change: Changes, job: Job) -> None:
    relay = _Relay()

    @change.on_undo
    def restore() -> None:
        job.parts[Requests].serve()
        for number, handler in relay.earlier.items():
            relay.set_handler(number, handler)

    change.replace(module, "signal", relay)
    change.replace(module, "getsignal", relay.getsignal)
