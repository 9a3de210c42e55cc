"""An in-process rank: what it would own as a process, and which rank each thread belongs to."""

from __future__ import annotations

import collections
import enum
import os
import threading
import weakref
from typing import TYPE_CHECKING, Any

from fakeaccel._machine.state import Context, machine
from fakeaccel._ranks.isolation.process_state import ProcessState
from fakeaccel._ranks.pending import LOCK, Pending

if TYPE_CHECKING:
    from fakeaccel._bridge.sites import Site
    from fakeaccel._collectives.work import Work
    from fakeaccel._ranks.scheduler import Job


class Unwind(BaseException):
    """Ends a rank after another has failed. It is no `Exception`, so that retry loops let it through."""


class Patience(enum.IntEnum):
    """What a waiting thread does when no rank can run."""

    NONE = 0  # it goes on without the result
    TIMED = 1  # it gets the error first, as its timeout would be the first to end
    ENDLESS = 2


class Rank:
    def __init__(self, job: Job, number: int, caller: ProcessState, variables: dict[str, str]) -> None:
        self.job = job
        self.number = number
        # A Gaudi process takes a card for itself, whatever index it then knows that card by.
        node = number if machine.settings.gaudi else number // machine.settings.device_count
        self.context = Context(number, node)
        self.state = ProcessState(self.context, caller, variables)
        self.tasks: list[Task] = []  # the first runs the rank's function
        self.result: Any = None
        self.ended = False
        self.death: BaseException | None = None  # what `inject` killed it with
        self.skip: BaseException | None = None  # what it left a test with, short of failing
        # c10d's tables, as the attributes of its `_World`.
        self.world: dict[str, Any] = {}
        self.address: object = None  # where its last rendezvous was
        self.inits: collections.Counter[object] = collections.Counter()  # how often it has made each group
        self.generation: object = None  # identifies its default group among those of the job
        self.works: weakref.WeakSet[Work] | None = None  # of its asynchronous calls, once it makes one
        self.code_caches: dict[int, int] = {}  # the id of its own, for each of dynamo's
        self.completions: list[Pending] = []  # of futures that are pending, or failed unnoticed

    def note_work(self, work: Work) -> None:
        if self.works is None:
            self.works = weakref.WeakSet()
        self.works.add(work)

    def release(self) -> None:
        """Let go of what the rank held, now rather than when the garbage collector comes by."""
        self.result = self.skip = None
        self.world.clear()
        self.state.values.clear()
        for work in self.works or ():  # torch keeps, for ever, one whose result was never used
            work.tensors = work.flights = ()

    def helpers(self) -> list[Task]:
        """The live threads that the rank's own code has started."""
        return [task for task in self.tasks if not task.takes_turns]


class Task:
    """One thread of a rank. Those that the rank's code starts run freely, without taking turns."""

    def __init__(self, rank: Rank, thread: threading.Thread, takes_turns: bool) -> None:
        self.rank = rank
        self.thread = thread
        self.takes_turns = takes_turns
        self.started = False
        self.gate = threading.Lock()  # held, except to let the thread go on
        self.gate.acquire()
        self.awaited: Pending | None = None
        self.patience = Patience.ENDLESS
        self.site: Site = None  # where it waits
        self.polling = False  # whether it has passed the baton only to look again later
        self.idle_in: str | None = None  # a wait that the scheduler cannot see into
        self.idle_for: float | None = None  # its timeout
        self.last_seen: tuple[object, float] = None, 0.0  # where the watchdog saw it, and since when
        self.error: BaseException | None = None  # to raise when it next runs


class _Here(threading.local):
    task: Task | None = None


here = _Here()


def _leave_the_job() -> None:
    """A forked child, such as a loader's worker, is still of its rank, but the other ranks are not there."""
    LOCK._at_fork_reinit()  # type: ignore[attr-defined]
    if here.task:
        here.task.takes_turns = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_job)


def current_rank() -> Rank | None:
    """The in-process rank that this thread belongs to, if any."""
    return task.rank if (task := here.task) else None
