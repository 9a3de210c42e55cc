"""What each stream has done to one allocation, for as long as it may still be running."""

from __future__ import annotations

import torch

from fakeaccel._checks.races.access_log import AccessLog, same_process
from fakeaccel._checks.races.footprints import Footprint, footprints_of
from fakeaccel._machine.activity import Activity, Kind
from fakeaccel._machine.memory import Allocation
from fakeaccel._machine.streams import Timeline


class History:
    __slots__ = ("reads", "recorded", "writes")

    def __init__(self, allocation: Allocation) -> None:
        self.reads, self.writes = AccessLog(), AccessLog()
        self.recorded: set[Timeline] = set()  # given to `record_stream`

        notes = [
            (activity, region.geometry, writes)
            for region in list(allocation.regions.values())
            for activity, writes in ((region.read, False), (region.write, True))
            if activity is not None
        ]
        if allocation.birth.kind is not Kind.ALLOC:
            notes.append((allocation.birth, (torch.uint8, (allocation.nbytes,), (1,), 0), True))
        for activity, geometry, writes in sorted(notes, key=lambda note: note[0].tick):
            for footprint in footprints_of(activity.selection, allocation, geometry):
                self.add(activity, footprint, writes)

    def conflict(
        self, activity: Activity[object], footprint: Footprint, writes: bool
    ) -> tuple[Activity[object], bool] | None:
        """An access that this one races with, and whether that is a write."""
        if earlier := self.writes.conflict(activity, footprint):
            return earlier, True
        if writes and (earlier := self.reads.conflict(activity, footprint)):
            return earlier, False
        return None

    def add(self, activity: Activity[object], footprint: Footprint, writes: bool) -> None:
        (self.writes if writes else self.reads).add(activity, footprint)

    def unprotected(self, owner: Timeline) -> list[Activity[object]]:
        """The accesses that neither the order of `owner` nor `record_stream` would make a reuse wait for."""
        guards = (owner, *self.recorded)
        return [
            last
            for last in self.reads.latest() + self.writes.latest()
            if last.stream not in self.recorded
            and same_process(owner, last.stream)
            and not any(each.follows(last.stream, last.tick) for each in guards)
        ]
