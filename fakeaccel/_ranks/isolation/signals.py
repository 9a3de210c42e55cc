"""Signal handlers of in-process ranks. Python lets only the main thread set one, and a rank is not that."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from fakeaccel._ranks.ranks import here

_requests: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()


class _Relay:
    """Stands in for `signal.signal`. A signal reaches the handler of every rank, on the main thread."""

    def __init__(self) -> None:
        self.set_handler = signal.signal
        self.handlers: dict[int, dict[int, Any]] = {}  # by signal, and then by rank
        self.earlier: dict[int, Any] = {}

    def __call__(self, number: int, handler: Any) -> Any:
        if (task := here.task) is None or not task.takes_turns:
            return self.set_handler(number, handler)
        if number not in self.earlier:
            installed: concurrent.futures.Future[None] = concurrent.futures.Future()
            (done := threading.Lock()).acquire()  # a bare lock, so that the baton stays here
            installed.add_done_callback(lambda _: done.release())
            _requests.put(functools.partial(self._install, number, installed))
            while not done.acquire(timeout=0.05):
                task.rank.job.check(task)
            installed.result()
        handlers = self.handlers[number]
        previous, handlers[task.rank.number] = handlers.get(task.rank.number, self.earlier[number]), handler
        return previous

    def _install(self, number: int, installed: concurrent.futures.Future[None]) -> None:
        try:
            self.earlier[number], self.handlers[number] = self.set_handler(number, self._deliver), {}
        except (ValueError, OSError) as error:
            installed.set_exception(error)
        else:
            installed.set_result(None)

    def _deliver(self, number: int, frame: Any) -> None:
        for handler in list(self.handlers[number].values()):
            if callable(handler):
                handler(number, frame)
            elif handler == signal.SIG_DFL:
                self.set_handler(number, handler)
                signal.raise_signal(number)


def serve() -> None:
    """Set the handlers that ranks have asked for. The caller of `spawn` does, as it watches them."""
    while not _requests.empty():
        _requests.get()()


@contextlib.contextmanager
def relayed() -> Iterator[None]:
    relay: Any = _Relay()
    signal.signal = relay
    try:
        yield
    finally:
        serve()
        signal.signal = relay.set_handler
        for number, handler in relay.earlier.items():
            signal.signal(number, handler)
