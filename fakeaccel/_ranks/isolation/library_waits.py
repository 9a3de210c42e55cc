"""The standard library's waits, in forms that let other ranks run meanwhile."""

from __future__ import annotations

import functools
import multiprocessing
import selectors
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.synchronize import SemLock
from typing import Any

from fakeaccel._ops.library import hide_from_dynamo
from fakeaccel._ranks.ranks import Task, here
from fakeaccel._ranks.waiting import idle

_allocate_lock: Callable[[], threading.Lock] = threading._allocate_lock  # type: ignore[attr-defined]
_NAP = 0.05  # seconds for which a sleeping rank may miss that the job has failed
_A_LOCK = "a lock, event or queue"


def _turn_taker() -> Task | None:
    task = here.task
    return task if task and task.takes_turns and task.rank.job.failure is None else None


def _join(original: Callable[..., None], thread: threading.Thread, timeout: float | None = None) -> None:
    if (task := _turn_taker()) is None:
        return original(thread, timeout)

    def attempt(seconds: float) -> bool:
        original(thread, seconds)
        return not thread.is_alive()

    idle(task, attempt, timeout, "a thread")
    return None


class _Waiter:
    """The lock on which a `Condition` sleeps, and so an `Event`, a `Queue` or a `Future` too."""

    def __init__(self, task: Task) -> None:
        self._task, self._lock = task, _allocate_lock()
        self.release = self._lock.release

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if self._lock.acquire(False):
            return True
        limit = None if timeout < 0 else timeout
        return blocking and idle(self._task, self._attempt, limit, _A_LOCK)

    def _attempt(self, seconds: float) -> bool:
        return self._lock.acquire(True, seconds)


def _allocate_waiter() -> Any:
    task = _turn_taker()
    return _Waiter(task) if task and sys._getframe(1).f_code.co_name == "wait" else _allocate_lock()


class _Sleep:
    """A rank that sleeps twice on one line is polling, perhaps for another rank."""

    def __init__(self, original: Callable[[float], None]) -> None:
        self._original = original
        self._last: object = None

    @hide_from_dynamo
    def __call__(self, seconds: float) -> None:
        if (task := _turn_taker()) is None or seconds < 0:
            return self._original(seconds)
        end, caller = time.monotonic() + seconds, sys._getframe(1)
        place = task, caller.f_code, caller.f_lasti
        if place == self._last:
            task.rank.job.pause(task)
        self._last = place
        while (left := end - time.monotonic()) > 0:
            self._original(min(left, _NAP))
            task.rank.job.check(task)
        return None


def _acquire(lock: Any, block: bool = True, timeout: float | None = None) -> Any:
    """`multiprocessing` builds its locks, events and barriers on this."""
    acquire = lock._semlock.acquire
    if not block or (task := _turn_taker()) is None:
        return acquire(block, timeout)
    if acquire(False):
        return True
    others = bool(multiprocessing.active_children() or multiprocessing.parent_process())
    return idle(task, functools.partial(acquire, True), timeout, _A_LOCK, outside=others)


# Each lock has its own `acquire`, which only a property of the class can override.
_ACQUIRE = property(
    lambda lock: functools.partial(_acquire, lock), lambda lock, method: vars(lock).update(acquire=method)
)


def _until_ready(original: Callable[..., Any], source: object, timeout: float | None = None) -> Any:
    """Call a method that waits for files, and returns something true once one is ready."""
    if (timeout is not None and timeout <= 0) or (task := _turn_taker()) is None:
        return original(source, timeout)
    ready = None

    def attempt(seconds: float) -> bool:
        nonlocal ready
        return bool(ready := original(source, seconds))

    idle(task, attempt, timeout, "a pipe or an event loop", outside=True)
    return ready


def _receive(original: Callable[..., Any], connection: Any, maxsize: int | None = None) -> Any:
    if _turn_taker():
        connection._poll(None)
    return original(connection, maxsize)


def replacements() -> list[tuple[Any, str, Any]]:
    """Each attribute to replace while ranks run: its holder, its name and its new value."""
    methods: list[tuple[Any, str, Callable[..., Any]]] = [
        (threading.Thread, "join", _join),
        (Connection, "_poll", _until_ready),
        (Connection, "_recv_bytes", _receive),
        (selectors.DefaultSelector, "select", _until_ready),  # where asyncio waits
    ]
    return [
        *((holder, name, _around(getattr(holder, name), wait)) for holder, name, wait in methods),
        (threading, "_allocate_lock", _allocate_waiter),
        (time, "sleep", _Sleep(time.sleep)),
        (SemLock, "acquire", _ACQUIRE),
        (SemLock, "__enter__", _acquire),
    ]


def _around(original: Callable[..., Any], wait: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: wait(original, *args, **kwargs)
