"""The baton: one in-process rank runs at a time, and a seed decides which is next."""

from __future__ import annotations

import collections
import functools
import random
import sys
import threading
from collections.abc import Callable
from typing import Any

from fakeaccel._bridge.sites import user_site
from fakeaccel._errors import RankKilled
from fakeaccel._machine.state import local, machine
from fakeaccel._ranks import diagnosis
from fakeaccel._ranks.isolation.process_state import ProcessState
from fakeaccel._ranks.pending import LOCK, Pending
from fakeaccel._ranks.ranks import Patience, Rank, Task, Unwind, here

_start_thread = threading.Thread.start


class Job:
    """One run of some in-process ranks."""

    def __init__(self, seed: int, caller: ProcessState) -> None:
        self.seed = seed
        self.ranks: list[Rank] = []
        self.threads: list[threading.Thread] = []  # of the tasks that take turns, once started
        self.shared: dict[object, Any] = {}  # hubs and stores, by what identifies them to every rank
        self.running: Task | None = None
        self.runnable: collections.deque[Task] = collections.deque()
        self.impatient: dict[Task, None] = {}  # those that wait only while another can run
        self.unfinished = 0  # tasks that take turns
        self.progress = 0  # grows whenever a rank does something that another may be waiting for
        self.failure: BaseException | None = None
        self.over = threading.Lock()  # held until the last task has ended
        self.over.acquire()
        self._random = random.Random(seed) if seed else None
        self._state = caller  # the one that is in force
        self._last_verdict: tuple[int, Task] | None = None

    def add_task(self, rank: Rank, function: Callable[[], None], name: str) -> None:
        """Queue a function to take turns, on a thread of its own, as a part of `rank`."""

        def run() -> None:
            here.task = task
            # It cannot hold up the interpreter's exit, but the threads that it starts must not inherit that.
            task.thread._daemonic = False  # type: ignore[attr-defined]
            local.enter(rank.context)
            try:
                function()
            except BaseException as error:
                self.fail(error, rank)
            finally:
                self._end(task)

        task = Task(rank, threading.Thread(target=run, name=name, daemon=True), takes_turns=True)
        task.site = user_site() if here.task else None  # a future's thread has no line of the user's
        with LOCK:
            rank.tasks.append(task)
            self.unfinished += 1
            self.runnable.append(task)

    def begin(self) -> None:
        with LOCK:
            self._pass_baton()

    def block(self, task: Task, pending: Pending, patience: Patience) -> None:
        """Wait, on the thread of `task`, until `pending` is done or patience runs out."""
        with LOCK:
            self.check(task)
            if pending.done:
                return
            task.awaited, task.patience, task.site = pending, patience, user_site() or task.site
            pending.wakers.append(functools.partial(self._wake_if_waiting, task, pending))
            if patience is Patience.NONE:
                self.impatient[task] = None
            if task.takes_turns or self.running is None:
                self._pass_baton()
        self._resume(task)

    def pause(self, task: Task, *, polling: bool = True) -> None:
        """Give the other ranks a turn."""
        with LOCK:
            self.check(task)
            if polling and self.impatient and all(other.polling for other in self.runnable):
                self._wake(next(iter(self.impatient)))
            if not (task.takes_turns and self.runnable):
                return
            task.polling = polling
            self.runnable.append(task)
            self._pass_baton()
        self._resume(task)

    def shuffle(self, task: Task) -> None:
        """A point where the seed may hand the baton on, although this rank could continue."""
        self.progress += 1
        if self._random:
            self.pause(task, polling=False)

    def check(self, task: Task) -> None:
        """Raise if the rank of `task` may do nothing more."""
        if self.failure is not None:
            raise Unwind
        if isinstance(death := task.rank.death or sys.exc_info()[1], RankKilled):
            raise death  # a dead process runs no `finally`

    def fail(self, error: BaseException, rank: Rank | None = None) -> None:
        """Keep the first failure, and have every rank unwind."""
        with LOCK:
            if self.failure is not None:
                return
            self.failure = error
            if rank is not None:
                diagnosis.note_origin(error, rank)
            for task in self.waiting():
                self._wake(task)

    def waiting(self) -> list[Task]:
        return [task for rank in self.ranks for task in rank.tasks if task.awaited is not None]

    def break_deadlock(self) -> None:
        """Raise the reason in one waiting rank. If it handles the error, the job goes on."""
        victim, error = diagnosis.verdict(self)
        if self._last_verdict == (self.progress, victim):  # it has only gone back to waiting
            return self.fail(error, victim.rank)
        self._last_verdict = self.progress, victim
        assert victim.awaited is not None
        victim.error = error
        victim.awaited.abandon(error)
        return self._wake_if_waiting(victim, victim.awaited)

    def switch_to(self, state: ProcessState) -> None:
        if state is not self._state:
            self._state.hand_over(state)
            self._state = state
            machine.context = state.context

    def disown(self, task: Task) -> None:
        """Take the baton from a failed job's task that will not give it up, so the others can unwind."""
        with LOCK:
            if self.running is task:
                task.takes_turns = False
                self._leave()

    def dismantle(self) -> None:
        for rank in self.ranks:
            rank.release()
        self.ranks.clear()
        self.shared.clear()
        self.failure = Unwind()

    def _resume(self, task: Task) -> None:
        task.gate.acquire()
        task.polling = False
        error, task.error = task.error, None
        if error is not None:
            raise error
        self.check(task)

    def _wake_if_waiting(self, task: Task, pending: Pending | None) -> None:
        if pending is not None and task.awaited is pending:
            self._wake(task)

    def _wake(self, task: Task) -> None:
        task.awaited = None
        self.impatient.pop(task, None)
        if not task.takes_turns:
            return task.gate.release()
        self.runnable.append(task)
        return self._pass_baton() if self.running is None else None

    def _end(self, task: Task) -> None:
        with LOCK:
            task.rank.tasks.remove(task)
            self.progress += 1
            if task.takes_turns:
                self._leave()

    def _leave(self) -> None:
        self.unfinished -= 1
        if self.unfinished:
            return self._pass_baton()
        self.running = None
        return self.over.release()

    def _start(self, task: Task) -> None:
        """Start a thread at its first turn, without waiting until it is up: it has the baton."""
        task.started = True
        self.threads.append(thread := task.thread)
        thread._started.wait = lambda: True  # type: ignore[attr-defined]
        try:
            _start_thread(thread)
        except RuntimeError as error:  # the system has no more threads to give
            self.threads.pop()
            self.fail(error, task.rank)
            for each in [each for each in self.runnable if not each.started]:
                self.runnable.remove(each)
                self.unfinished -= 1
            self._end(task)

    def _pass_baton(self) -> None:
        self.running = None
        if self.runnable:
            if self._random:
                self.runnable.rotate(self._random.randrange(len(self.runnable)))
            task = self.running = self.runnable.popleft()
            self.switch_to(task.rank.state)
            task.gate.release() if task.started else self._start(task)
        elif self.impatient:
            self._wake(next(iter(self.impatient)))
        elif self.unfinished and all(task.awaited for rank in self.ranks for task in rank.tasks):
            self.break_deadlock()
        # Otherwise a thread that a rank started may still act. The watchdog sees to it if none does.
