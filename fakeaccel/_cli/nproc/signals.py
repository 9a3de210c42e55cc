"""The signals that a rank sends to itself, which must not reach the others."""

from __future__ import annotations

import functools
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from fakeaccel._cli.nproc.exits import end_abruptly, task_in_job
from fakeaccel._cli.nproc.modules import WHEN
from fakeaccel._cli.nproc.surroundings import Launch
from fakeaccel._ranks.isolation.real_processes import refusal
from fakeaccel._ranks.scheduler import Job, Task, Unwind, here
from fakeaccel._registry import Changes, Scope, patch

_HARMLESS = ("SIGCHLD", "SIGCONT", "SIGURG", "SIGWINCH")
_STOPPING = ("SIGSTOP", "SIGTSTP", "SIGTTIN", "SIGTTOU")


def _deliver(task: Task, number: int) -> None:
    """Do, on one of its threads, what the rank's process would do at a signal."""
    handler, name = signal.getsignal(number), _name_of(number)
    if not callable(handler):
        if handler != signal.SIG_IGN and name in _STOPPING:
            raise refusal(task.rank, f"{name} would stop the process that in-process ranks share")
        if handler != signal.SIG_IGN and name not in _HARMLESS:
            end_abruptly(task, 128 + number)
        return
    try:
        handler(number, None)
    except BaseException as error:
        if task.takes_turns or isinstance(error, Unwind):
            raise
        reason = (
            f"rank {task.rank.number}'s handler of {name} raised {error!r}, "
            "and an in-process rank cannot be interrupted"
        )
        task.rank.job.fail(refusal(task.rank, reason))


def _name_of(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


@patch("signal", "A signal that a rank sends to itself would reach them all.", scope=Scope.JOB, when=WHEN)
def own_signals_of_each_rank(module: Any, change: Changes, job: Job) -> None:
    launch, kill, raise_signal, set_wakeup_fd = (
        job.parts[Launch],
        os.kill,
        signal.raise_signal,
        signal.set_wakeup_fd,
    )

    def send(pid: int, number: int, otherwise: Callable[[], None]) -> None:
        if (task := task_in_job(launch)) and pid == launch.process and number in signal.valid_signals():
            _deliver(task, number)
        else:
            otherwise()

    def refuse_wakeup(*args: Any, **kwargs: Any) -> Any:
        if task := task_in_job(launch):
            raise refusal(task.rank, "an event loop of an in-process rank cannot handle signals")
        return set_wakeup_fd(*args, **kwargs)

    change.replace(os, "kill", lambda pid, number: send(pid, number, functools.partial(kill, pid, number)))
    change.replace(
        module,
        "raise_signal",
        lambda number: send(os.getpid(), number, functools.partial(raise_signal, number)),
    )
    change.replace(module, "set_wakeup_fd", refuse_wakeup)


class _Alarm:
    """One rank's ITIMER_REAL."""

    def __init__(self) -> None:
        self._timer: threading.Timer | None = None
        self._due = self._interval = 0.0

    def read(self) -> tuple[float, float]:
        return max(self._due - time.monotonic(), 0.0), self._interval

    def set(self, seconds: float, interval: float = 0.0) -> tuple[float, float]:
        before = self.read()
        if self._timer:
            self._timer.cancel()
        self._timer, self._due, self._interval = None, time.monotonic() + seconds, interval
        if seconds:
            self._timer = threading.Timer(seconds, self._ring)
            self._timer.daemon = True
            self._timer.start()
        return before

    def _ring(self) -> None:
        if (task := here.task) and not task.rank.ended:
            self.set(self._interval, self._interval)
            _deliver(task, signal.SIGALRM)


@patch("signal", "A process has one alarm, which any rank could cancel.", scope=Scope.JOB, when=WHEN)
def alarm_of_each_rank(module: Any, change: Changes, job: Job) -> None:
    launch = job.parts[Launch]
    alarm, get_timer, set_timer = module.alarm, module.getitimer, module.setitimer

    def own(which: int) -> _Alarm | None:
        task = task_in_job(launch)
        return task.rank.context.parts[_Alarm] if task and which == signal.ITIMER_REAL else None

    def set_alarm(seconds: int, /) -> Any:
        timer = own(signal.ITIMER_REAL)
        return math.ceil(timer.set(seconds)[0]) if timer else alarm(seconds)

    def setitimer(which: int, seconds: float, interval: float = 0.0, /) -> Any:
        timer = own(which)
        return timer.set(seconds, interval) if timer else set_timer(which, seconds, interval)

    def getitimer(which: int, /) -> Any:
        timer = own(which)
        return timer.read() if timer else get_timer(which)

    change.replace(module, "alarm", set_alarm)
    change.replace(module, "setitimer", setitimer)
    change.replace(module, "getitimer", getitimer)
