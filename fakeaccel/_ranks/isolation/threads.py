"""While ranks run: threads inherit their rank, and the standard library's waits pass the baton."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from fakeaccel._collectives import world
from fakeaccel._machine.state import local
from fakeaccel._ranks.isolation import library_waits
from fakeaccel._ranks.pending import LOCK
from fakeaccel._ranks.ranks import Task, Unwind, here

sleep = time.sleep  # the one that passes no baton


def _start(original: Callable[..., None], thread: threading.Thread) -> None:
    if (parent := here.task) is None:
        return original(thread)
    rank, run = parent.rank, thread.run
    task = Task(rank, thread, takes_turns=False)

    def run_in_rank() -> None:
        here.task = task
        local.enter(rank.context)
        world.adopt_groups(rank)
        try:
            with contextlib.suppress(Unwind):
                run()
        finally:
            vars(thread).pop("run", None)
            world.forget_groups(rank)
            with LOCK:
                rank.tasks.remove(task)

    with LOCK:
        rank.tasks.append(task)
    thread.run = run_in_rank  # type: ignore[method-assign]
    here.task = None  # it waits for the thread to be up, which is no reason to pass the baton
    try:
        return original(thread)
    except RuntimeError:
        vars(thread).pop("run", None)
        rank.tasks.remove(task)
        raise
    finally:
        here.task = parent


@contextlib.contextmanager
def rank_aware() -> Iterator[None]:
    start = threading.Thread.start
    changes = [
        (threading.Thread, "start", lambda thread: _start(start, thread)),
        *library_waits.replacements(),
    ]
    with contextlib.ExitStack() as stack:
        for holder, name, value in changes:
            if name in vars(holder):
                stack.callback(setattr, holder, name, vars(holder)[name])
            else:
                stack.callback(delattr, holder, name)
            setattr(holder, name, value)
        yield
