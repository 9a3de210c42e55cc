"""The standard library's waits, in forms that let other ranks run meanwhile."""

from __future__ import annotations

import functools
import multiprocessing
import threading
from collections.abc import Callable
from typing import Any

from fakeaccel._ranks.scheduler import Job, Task, here
from fakeaccel._ranks.waiting import idle
from fakeaccel._registry import Changes, Scope, patch

_BLOCKS = "would keep the others from running"
_A_LOCK = "a lock, event or queue"


def turn_taker() -> Task | None:
    task = here.task
    return task if task and task.takes_turns and task.rank.job.failure is None else None


def _join(original: Callable[..., None], thread: threading.Thread, timeout: float | None = None) -> None:
    if (task := turn_taker()) is None:
        return original(thread, timeout)

    def attempt(seconds: float) -> bool:
        original(thread, seconds)
        return not thread.is_alive()

    idle(task, attempt, timeout, "a thread")
    return None


def _wait(original: Callable[..., bool], condition: Any, timeout: float | None = None) -> bool:
    """`Condition.wait`, on which an `Event`, a `Queue` and a `Future` are built too."""
    if (task := turn_taker()) is None or not condition._is_owned():
        return original(condition, timeout)
    (waiter := threading.Lock()).acquire()
    condition._waiters.append(waiter)
    held, notified = condition._release_save(), False
    try:
        return (notified := idle(task, functools.partial(waiter.acquire, True), timeout, _A_LOCK))
    finally:
        condition._acquire_restore(held)
        if not notified and waiter in condition._waiters:
            condition._waiters.remove(waiter)


def _acquire(lock: Any, block: bool = True, timeout: float | None = None) -> Any:
    """`multiprocessing` builds its locks, events and barriers on this."""
    acquire = lock._semlock.acquire
    if not block or (task := turn_taker()) is None:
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
    if (timeout is not None and timeout <= 0) or (task := turn_taker()) is None:
        return original(source, timeout)
    ready = None

    def attempt(seconds: float) -> bool:
        nonlocal ready
        return bool(ready := original(source, seconds))

    idle(task, attempt, timeout, "a pipe or an event loop", outside=True)
    return ready


def _receive(original: Callable[..., Any], connection: Any, maxsize: int | None = None) -> Any:
    if turn_taker():
        connection._poll(None)
    return original(connection, maxsize)


def _wrap(change: Changes, cls: type, name: str, wait: Callable[..., Any]) -> None:
    original = getattr(cls, name)
    change.replace(cls, name, lambda *args, **kwargs: wait(original, *args, **kwargs))


@patch(
    "threading",
    "A rank that joins a thread would keep the ranks that it needs from running.",
    scope=Scope.JOB,
)
def thread_joins(module: Any, change: Changes, job: Job) -> None:
    _wrap(change, module.Thread, "join", _join)


@patch("threading", f"A rank that waits for an event, a queue or a future {_BLOCKS}.", scope=Scope.JOB)
def condition_waits(module: Any, change: Changes, job: Job) -> None:
    _wrap(change, module.Condition, "wait", _wait)


@patch("selectors", f"A rank that waits in asyncio's loop {_BLOCKS}.", scope=Scope.JOB)
def event_loop_waits(module: Any, change: Changes, job: Job) -> None:
    _wrap(change, module.DefaultSelector, "select", _until_ready)


@patch("multiprocessing.connection", f"A rank that waits for a pipe {_BLOCKS}.", scope=Scope.JOB)
def pipe_waits(module: Any, change: Changes, job: Job) -> None:
    _wrap(change, module.Connection, "_poll", _until_ready)
    _wrap(change, module.Connection, "_recv_bytes", _receive)


@patch("multiprocessing.synchronize", f"A rank that waits for a process's lock {_BLOCKS}.", scope=Scope.JOB)
def semaphore_waits(module: Any, change: Changes, job: Job) -> None:
    change.add(module.SemLock, "acquire", _ACQUIRE)
    change.replace(module.SemLock, "__enter__", _acquire)
