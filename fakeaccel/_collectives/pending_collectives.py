"""Pending collectives: a process has made them, and has not yet learned how they ended."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fakeaccel._checks.races.ordering import Completers
from fakeaccel._collectives import buffers
from fakeaccel._collectives.calls import Call
from fakeaccel._collectives.matching import CallMatcher
from fakeaccel._machine.activity import Activity, CollectiveCall
from fakeaccel._machine.memory import Region
from fakeaccel._machine.state import channels, local, machine
from fakeaccel._machine.streams import Mark, Timeline
from fakeaccel._ranks.diagnosis import with_seed
from fakeaccel._ranks.scheduler import WaitMode, here
from fakeaccel._ranks.waiting import wait_briefly

_QUEUE_DEPTH = 64  # calls that a rank makes ahead of the others before it lets them catch up


class PendingCollective:
    """A call that has been posted, with its place on the device."""

    __slots__ = (
        "activity",
        "bounds",
        "call",
        "mark",
        "matcher",
        "pending_in_process",
        "regions",
        "seconds",
        "spans",
    )

    def __init__(
        self,
        call: Call,
        matcher: CallMatcher,
        seconds: float,
        activity: Activity[CollectiveCall] | None,
        regions: tuple[list[Region], list[Region]],
    ) -> None:
        self.call = call
        self.matcher = matcher
        self.seconds = seconds  # the group's timeout
        self.activity = activity
        self.regions = regions
        self.mark = Mark()  # what a stream must wait for, if the call is not on the caller's stream
        self.spans: Sequence[range] = ()  # of its outputs
        self.bounds = 0, 0  # the addresses between which they all lie
        self.pending_in_process: dict[PendingCollective, None] = {}

    def run_async(self) -> None:
        """Let the caller go on before the call is done."""
        self.spans = [buffers.span(output) for output in self.call.outputs]
        self.bounds = _bounds(self.spans)
        if self.activity:
            self.mark = self.activity.stream.mark()
            _watch_syncs()
        self.pending_in_process = local.context.parts[_PendingInProcess]
        self.pending_in_process[self] = None
        if len(self.pending_in_process) % _QUEUE_DEPTH == 0 and not self.call.is_transfer:
            wait_briefly(self.call, 0)

    def wait(self, seconds: float | None = None) -> None:
        """Wait until the outputs hold their values, for `seconds` or else the group's timeout."""
        call = self.call
        try:
            if (task := here.task) and not self.matcher.is_remote:
                while not call.done:
                    task.rank.job.block(task, call, WaitMode.WITH_TIMEOUT if seconds else WaitMode.FOREVER)
            else:
                self.matcher.wait(call, seconds or self.seconds)
        finally:
            if call.done:
                self.pending_in_process.pop(self, None)
        activity, self.activity = self.activity, None
        regions, self.regions = self.regions, ([], [])
        if call.error is not None:
            raise with_seed(call.error)
        if activity:
            channels.collective.end(activity, *regions)


class _PendingInProcess(dict[PendingCollective, None]):
    """The asynchronous calls of one process, oldest first."""


def wait_for_writers(hosts: Sequence[torch.Tensor]) -> None:
    """Wait for the calls that have yet to write these tensors, and forget those that are done."""
    if not (collectives := local.context.parts[_PendingInProcess]):
        return
    spans = [buffers.span(host) for host in hosts]
    start, stop = _bounds(spans)
    for collective in list(collectives):
        if collective.call.done:
            if collective.call.error is None:
                collective.wait()
        elif (
            start < collective.bounds[1]
            and collective.bounds[0] < stop
            and buffers.overlap(collective.spans, spans)
        ):
            collective.wait()


def _bounds(spans: Sequence[range]) -> tuple[int, int]:
    return min((span.start for span in spans), default=0), max((span.stop for span in spans), default=0)


class LastWriters:
    """Those among the calls of one communicator that may not have written their outputs yet.

    Collectives end in order, and so do the receives from one rank, so the last of each stands for the rest.
    """

    def __init__(self) -> None:
        self._by_source: dict[object, PendingCollective] = {}

    def add(self, posted: PendingCollective) -> list[PendingCollective]:
        """Returns the earlier calls that a wait for this one covers, and that may end after it."""
        call = posted.call
        source = (call.op, call.peer) if call.is_transfer else None
        self._by_source = {key: each for key, each in self._by_source.items() if not each.call.done}
        earlier = [each for key, each in self._by_source.items() if key != source]
        if call.outputs:
            self._by_source[source] = posted
        return earlier


def drain(matcher: CallMatcher | None = None) -> None:
    """Wait for every call of this process, or those of one group."""
    for collective in list(local.context.parts[_PendingInProcess]):
        if matcher in (None, collective.matcher):
            collective.wait()


def forget(matcher: CallMatcher) -> None:
    collectives = local.context.parts[_PendingInProcess]
    for collective in [collective for collective in collectives if collective.matcher is matcher]:
        collectives.pop(collective, None)


def _wait_for_covered(sync: Activity[Mark], reads: Sequence[Region], writes: Sequence[Region]) -> None:
    _complete(sync.stream, sync.detail)


def _complete(stream: Timeline, mark: Mark) -> None:
    for collective in list(stream.allocator.process.parts[_PendingInProcess]):
        if (activity := collective.activity) and activity.tick <= mark.get(activity.stream, 0):
            collective.wait()


def _watch_syncs() -> None:
    if _wait_for_covered not in channels.sync.before:
        channels.sync.attach(before=_wait_for_covered)
        channels.poll.attach(before=_wait_for_covered)
        machine.parts[Completers].append(_complete)
