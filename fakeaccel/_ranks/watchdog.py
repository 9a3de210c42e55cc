"""What the caller of `spawn` does meanwhile: it looks for hangs that the scheduler cannot see."""

from __future__ import annotations

import ctypes
import math
import threading
import time
from collections.abc import Iterable
from typing import Any

from fakeaccel._bridge.guesses import frame_of, is_blocked, position_of
from fakeaccel._bridge.sites import describe, user_site
from fakeaccel._machine.state import channels
from fakeaccel._ranks import diagnosis
from fakeaccel._ranks.isolation import signals
from fakeaccel._ranks.pending import LOCK
from fakeaccel._ranks.scheduler import Job, Task, Unwind, here
from fakeaccel._registry import Changes, Scope, patch

_TICK = 0.05  # seconds between looks
_STUCK = 2.0  # seconds of stillness after which a wait on a lock is taken for endless
_STALLED = 0.25  # the same, where every rank waits in the backend and only their threads could help
_STALLED_AT_MOST = 10.0
_UNWIND = 0.5  # seconds that a rank of a failed job gets before it is forced to end, and then left behind
_BUSY = 0.05  # the share of a core above which something is still going on


def supervise(job: Job) -> None:
    """Start the job, and return once every rank has ended. Ctrl-C becomes the job's failure."""
    watch = _Watch(job)
    try:
        job.begin()
        while job.failure is None:
            if job.over.acquire(timeout=_TICK):
                return
            job.parts[signals.Requests].serve()
            with LOCK:
                watch.look()
    except BaseException as error:
        job.fail(error)
        job.failure = error  # an interrupt matters more than a rank's failure
    _unwind(job)


def may_act(task: Task) -> bool:
    """Whether a thread that a rank started will do something without being woken."""
    frame = frame_of(task.thread)
    place, now = (position_of(frame), task.rank.job.progress), time.monotonic()
    if place != task.last_seen[0]:
        task.last_seen = place, now
    settled = frame is not None and now - task.last_seen[1] > _TICK / 2 and is_blocked(frame)
    return task.awaited is None and not settled


def _timeout_factor(helpers: Iterable[Task]) -> float:
    """How many times longer to wait for the sake of these threads. A daemon is mostly a heartbeat."""
    return max((10 if task.thread.daemon else math.inf for task in helpers if may_act(task)), default=1)


class _Watch:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.progress = job.progress
        self.last_position: object = None
        self.since = self.cpu = 0.0

    def look(self) -> None:
        job, running = self.job, self.job.running
        if self.progress != job.progress:  # finding one thread's frame takes a walk over all of them
            self.progress, self.last_position = job.progress, None
            return
        frame = frame_of(running.thread) if running else None
        in_c_call = frame is not None and running is not None and not running.idle_in
        position = job.progress, position_of(frame) if in_c_call else None
        if position != self.last_position:
            self.last_position, self.since, self.cpu = position, time.monotonic(), time.process_time()
        still = time.monotonic() - self.since
        if still < (_STUCK if running else _STALLED):
            return
        factor = _timeout_factor(helper for rank in job.ranks for helper in rank.helpers())
        if running is None:
            if still > min(_STALLED * factor, _STALLED_AT_MOST) and job.waiting():
                job.break_deadlock()
                self.last_position = None
        elif still < _STUCK * factor:
            return
        elif not in_c_call:
            if all(task.idle_in and task.idle_for is None for task in (running, *job.runnable)):
                self.report({task: _stuck_line(task) for task in (running, *job.runnable)})
        elif time.process_time() - self.cpu > _BUSY * still:
            self.last_position = None
        elif frame and is_blocked(frame):
            self.report({running: f"{{is|are}} stuck on a lock at {describe(user_site(frame))}"})

    def report(self, stuck: dict[Task, str]) -> None:
        self.job.fail(
            diagnosis.deadlock(self.job, stuck), min((t.rank for t in stuck), key=lambda r: r.number)
        )


def _stuck_line(task: Task) -> str:
    return f"{{is|are}} stuck on {task.idle_in} at {describe(task.site)}"


def _stop_at_activity(*_: object) -> None:
    if (task := here.task) and task.error is _STOP:
        task.error = None
        raise Unwind


_STOP = Unwind()


def _unwind(job: Job) -> None:
    """Wait for the ranks of a failed job to end, and force one that does not."""
    with channels.kernel.observed(before=_stop_at_activity), channels.copy.observed(before=_stop_at_activity):
        watched, ticks, cpu = None, 0, time.process_time()
        while job.unfinished and not job.over.acquire(timeout=_TICK):
            busy = time.process_time() - cpu > _BUSY * _TICK
            with LOCK:
                task = job.running
                watched, ticks = task, ticks + 1 if watched is task else 0
                if task is None:
                    job.begin()
                elif ticks:
                    _force_to_stop(task, ticks * _TICK, busy)
            cpu = time.process_time()


def _force_to_stop(task: Task, seconds: float, busy: bool) -> None:
    """Take the gentlest step that can end a task which has kept its turn for `seconds` after a failure."""
    task.error = _STOP
    frame = frame_of(task.thread)
    if seconds >= 4 * _UNWIND or (not busy and frame and is_blocked(frame)):
        task.rank.job.abandon(task)
    elif seconds >= _UNWIND and busy:
        # Only if busy: while a blocked thread has an exception pending, Python 3.11 hangs every thread
        # that a debugger or coverage traces.
        interrupt_busy_rank.apply(task.thread)


@patch(
    "threading",
    "A rank that computes on after the job has failed would never end, and Python cannot stop a thread.",
    scope=Scope.JOB,
    when="after a failure",
)
def interrupt_busy_rank(module: Any, change: Changes, thread: threading.Thread) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Unwind))
    change.note("an exception raised in the rank's thread")
