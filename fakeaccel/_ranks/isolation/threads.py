"""The threads that a rank starts, which belong to that rank."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from fakeaccel._machine.state import local
from fakeaccel._ranks.hooks import Hooks
from fakeaccel._ranks.pending import LOCK
from fakeaccel._ranks.scheduler import Job, Task, Unwind, here
from fakeaccel._registry import Changes, Scope, patch


def _start(original: Callable[..., None], thread: threading.Thread) -> None:
    if (parent := here.task) is None:
        return original(thread)
    rank, run = parent.rank, thread.run
    task = Task(rank, thread, takes_turns=False)

    def run_in_rank() -> None:
        here.task = task
        local.enter(rank.context)
        try:
            with contextlib.suppress(Unwind), rank.job.parts[Hooks].thread(rank):
                run()
        finally:
            vars(thread).pop("run", None)
            with LOCK:
                rank.tasks.remove(task)

    with LOCK:
        rank.tasks.append(task)
    thread.run = run_in_rank  # type: ignore[method-assign]
    here.task = None  # it waits for the thread to be up, which is no reason to give up the turn
    try:
        return original(thread)
    except RuntimeError:
        vars(thread).pop("run", None)
        rank.tasks.remove(task)
        raise
    finally:
        here.task = parent


@patch("threading", "A thread that a rank starts must have that rank's groups and device.", scope=Scope.JOB)
def threads_of_each_rank(module: Any, change: Changes, job: Job) -> None:
    start = module.Thread.start
    change.replace(module.Thread, "start", lambda thread: _start(start, thread))
    change.note("the `run` of each thread that a rank starts")
