"""What becomes of an in-process rank's groups and calls as it starts threads, fails and ends."""

from __future__ import annotations

import traceback
from typing import Any

from fakeaccel._collectives import futures, pending_collectives, world
from fakeaccel._collectives.group import Group, Works, explain_sharing
from fakeaccel._errors import FakeAccelError
from fakeaccel._ranks.hooks import Hook, Hooks
from fakeaccel._ranks.scheduler import Job, Rank
from fakeaccel._registry import Changes, Scope, patch
from fakeaccel._tracebacks import add_note


class _Lifecycle(Hook):
    def thread_started(self, rank: Rank) -> None:
        world.adopt_groups(rank)

    def thread_ended(self, rank: Rank) -> None:
        world.forget_groups(rank)

    def rank_returned(self, rank: Rank) -> None:
        pending_collectives.drain()
        futures.await_all(rank)

    def rank_failed(self, rank: Rank, error: Exception) -> None:
        """torch says of another rank's group only that it does not know it."""
        if not isinstance(error, FakeAccelError) and (owner := _other_owner(error, rank)):
            add_note(error, explain_sharing(owner, rank))

    def rank_ended(self, rank: Rank) -> None:
        if groups := rank.context.parts[world.Tables].get("pg_map"):
            for group in groups:
                group.abort()
            world.forget_groups(rank)

    def rank_released(self, rank: Rank) -> None:
        # torch keeps, for ever, a work whose result was never used.
        for work in rank.context.parts.get(Works) or ():
            work.tensors = work.collectives = ()


def _other_owner(error: Exception, rank: Rank) -> Rank | None:
    """The other rank whose group was given to a function of torch.distributed that `error` has left."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith("torch.distributed"):
            for value in frame.f_locals.values():
                if type(value) is Group and value.owner not in (None, rank):
                    return value.owner
    return None


@patch(
    "torch.distributed.distributed_c10d",
    "C++ knows a group's name on one thread alone, and no process exits to end a rank's groups.",
    scope=Scope.JOB,
)
def groups_follow_their_rank(module: Any, change: Changes, job: Job) -> None:
    job.parts[Hooks].append(_Lifecycle())
    change.note("C++'s table of the names of groups")
