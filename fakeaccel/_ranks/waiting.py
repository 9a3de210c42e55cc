"""How a thread waits for other ranks, whether they are in this process or not."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

from fakeaccel._bridge.sites import user_site
from fakeaccel._ranks.pending import LOCK, Pending
from fakeaccel._ranks.scheduler import Task, WaitMode, here

_SLICE = 0.005  # seconds between looks at something that the scheduler cannot see into
_GRACE = 0.5  # seconds that a rank keeps its turn while it waits for a thread of its own


class _Waiting(threading.local):
    now = False


_waiting = _Waiting()


def is_waiting() -> bool:
    """Whether this thread is in `wait_for_event`, from which any exception may safely be raised."""
    return _waiting.now


def wait_for_event(event: threading.Event, seconds: float) -> bool:
    _waiting.now = True
    try:
        return event.wait(min(max(seconds, 0), threading.TIMEOUT_MAX))
    finally:
        _waiting.now = False


def wait_outside(pending: Pending, seconds: float) -> bool:
    """Wait in real time, on a thread that belongs to no in-process rank."""
    with LOCK:
        if pending.done:
            return True
        pending.wakers.append((event := threading.Event()).set)
    return wait_for_event(event, seconds)


def wait_briefly(pending: Pending, seconds: float) -> bool:
    """Wait while another in-process rank can run, or else for `seconds`. Says whether it is done."""
    if pending.done:
        return True
    if task := here.task:
        task.rank.job.block(task, pending, WaitMode.WHILE_OTHERS_RUN)
        return pending.done
    return wait_outside(pending, seconds)


def idle(
    task: Task, attempt: Callable[[float], bool], timeout: float | None, what: str, *, outside: bool = False
) -> bool:
    """Wait for something that the scheduler cannot see into, and let other ranks run meanwhile.

    `attempt` waits for up to the seconds that it is given, and says whether the wait is over. A wait
    that something `outside` this process may end is never taken for a hang.
    """
    job, start = task.rank.job, time.monotonic()
    task.idle_in, task.idle_for, task.site = what, math.inf if outside else timeout, user_site()
    try:
        while True:
            # A thread or process of its own, such as a loader's, answers soon. Giving up the turn for it
            # would make the order of the ranks depend on timing.
            helpers = task.rank.helpers()
            waited = time.monotonic() - start
            if attempt(0):
                return True
            if timeout is not None and waited >= timeout:
                # The caller may be polling, in waits too short to reach `_GRACE`. One that does not wait at
                # all may hold a lock, as an executor does.
                if timeout > 0:
                    job.pause(task)
                return attempt(0)
            job.check(task)
            before = job.progress
            if not (helpers or outside) or waited > _GRACE or any(helper.awaited for helper in helpers):
                job.pause(task)
            seconds = _SLICE if timeout is None else min(_SLICE, timeout - waited)
            if attempt(seconds if job.progress == before else 0):
                return True
    finally:
        task.idle_in = None
        job.progress += timeout is None
