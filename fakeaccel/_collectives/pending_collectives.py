"""Calls in flight: a process has made them, and has not yet learned how they ended."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch

from fakeaccel._collectives import buffers
from fakeaccel._collectives.calls import Call
from fakeaccel._collectives.matching import Hub
from fakeaccel._machine.activity import COLLECTIVE, POLL, SYNC, Activity
from fakeaccel._machine.memory import Region
from fakeaccel._machine.state import Context, local
from fakeaccel._machine.streams import Mark
from fakeaccel._ranks.diagnosis import with_seed
from fakeaccel._ranks.ranks import Patience, here
from fakeaccel._ranks.waiting import wait_briefly

_QUEUE_DEPTH = 64  # calls that a rank makes ahead of the others before it lets them catch up

_in_flight: weakref.WeakKeyDictionary[Context, dict[Flight, None]] = weakref.WeakKeyDictionary()


class Flight:
    """A call that has been posted, with its place on the device."""

    __slots__ = ("activity", "call", "mark", "queued", "regions", "seconds", "siblings", "spans")

    def __init__(
        self,
        call: Call,
        seconds: float,
        activity: Activity | None,
        regions: tuple[list[Region], list[Region]],
    ) -> None:
        self.call = call
        self.seconds = seconds  # the group's timeout
        self.activity = activity
        self.regions = regions
        self.mark: Mark = {}  # what a stream must wait for, if the call is not on the caller's stream
        self.queued = False  # whether the group's later collectives and batches follow it
        self.spans: Sequence[range] = ()  # of its outputs
        self.siblings: dict[Flight, None] = {}

    def detach(self) -> None:
        """Let the caller go on before the call is done."""
        self.spans = [buffers.span(output) for output in self.call.outputs]
        if self.activity:
            self.mark = self.activity.stream.mark()
            _watch_syncs()
        self.siblings = _in_flight.setdefault(local.context, {})
        self.siblings[self] = None
        if len(self.siblings) % _QUEUE_DEPTH == 0 and not self.call.is_transfer:
            wait_briefly(self.call, 0)

    def land(self, seconds: float | None = None) -> None:
        """Wait until the outputs hold their values, for `seconds` or else the group's timeout."""
        call = self.call
        try:
            if (task := here.task) and not call.hub.is_remote:
                while not call.done:
                    task.rank.job.block(task, call, Patience.TIMED if seconds else Patience.ENDLESS)
            else:
                call.hub.wait(call, seconds or self.seconds)
        finally:
            if call.done:
                self.siblings.pop(self, None)
        activity, self.activity = self.activity, None
        regions, self.regions = self.regions, ([], [])
        if call.error is not None:
            raise with_seed(call.error)
        if activity:
            COLLECTIVE.end(activity, *regions)


def make_way(hosts: Sequence[torch.Tensor]) -> None:
    """Land the calls that have yet to write these tensors, and forget those that are done."""
    if not (flights := _in_flight.get(local.context)):
        return
    spans = [buffers.span(host) for host in hosts]
    for flight in list(flights):
        if flight.call.done:
            if flight.call.error is None:
                flight.land()
        elif buffers.overlap(flight.spans, spans):
            flight.land()


def queued_writers(hub: Hub) -> list[Flight]:
    """The calls whose outputs a wait for the group's next queued call makes ready, and that lack them yet."""
    flights = list(_in_flight.get(local.context, ()))
    return [each for each in flights if each.call.hub is hub and each.queued and each.call.outputs]


def drain(hub: Hub | None = None) -> None:
    """Land every call of this process, or those of one group."""
    for flight in list(_in_flight.get(local.context, ())):
        if hub in (None, flight.call.hub):
            flight.land()


def forget(hub: Hub) -> None:
    flights = _in_flight.get(local.context, {})
    for flight in [flight for flight in flights if flight.call.hub is hub]:
        flights.pop(flight, None)


def _land_covered(sync: Activity, reads: Sequence[Region], writes: Sequence[Region]) -> None:
    mark: Mark = sync.detail
    for flight in list(_in_flight.get(sync.stream.allocator.context, ())):
        if (activity := flight.activity) and activity.tick <= mark.get(activity.stream, 0):
            flight.land()


def _watch_syncs() -> None:
    if _land_covered not in SYNC.before:
        SYNC.attach(before=_land_covered)
        POLL.attach(before=_land_covered)
