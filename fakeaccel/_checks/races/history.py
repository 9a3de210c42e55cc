"""What each stream has done to one allocation, for as long as it may still be running."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from fakeaccel._checks.races.spans import Span, span_of
from fakeaccel._machine.activity import Activity, Kind
from fakeaccel._machine.memory import Allocation
from fakeaccel._machine.selection import Selection
from fakeaccel._machine.streams import Timeline
from fakeaccel._machine.tensors import Geometry

# How many are kept for each stream. Forgetting an access can hide a race, but cannot invent one.
_MAX_ACCESSES = 4096
_MAX_SELECTIONS = 32


class Footprint(NamedTuple):
    """The bytes that an access touches: those of a region, or some of its elements."""

    span: Span
    selection: Selection | None = None

    def overlaps(self, other: Footprint) -> bool:
        if not self.span.overlaps(other.span):
            return False
        if not (self.selection or other.selection):
            return True
        size = max(self.span.stop, other.span.stop)
        return bool(np.any(self._painted(size) & other._painted(size)))

    def _painted(self, size: int) -> np.ndarray[Any, Any]:
        canvas = np.zeros(size, np.uint8)
        elements = self.span._replace(start=canvas.ctypes.data + self.span.start).array()
        chosen = self.selection.mask().numpy().reshape(elements.shape[:-1]) if self.selection else ...
        elements[chosen] = np.iinfo(elements.dtype).max
        return canvas


def footprint_of(activity: Activity[object], allocation: Allocation, geometry: Geometry) -> Footprint:
    selection = activity.selection
    return Footprint(
        _span_of(geometry), selection if selection and selection.narrows(allocation, geometry) else None
    )


_span_of = functools.lru_cache(maxsize=1024)(span_of)


class History:
    __slots__ = ("lanes", "recorded")

    def __init__(self, allocation: Allocation) -> None:
        # By stream and whether they write: the last access to each footprint, oldest first.
        self.lanes: dict[tuple[Timeline, bool], dict[Footprint, Activity[object]]] = {}
        self.recorded: set[Timeline] = set()  # given to `record_stream`

        notes = [
            (activity, footprint_of(activity, allocation, region.geometry), writes)
            for region in list(allocation.regions.values())
            for activity, writes in ((region.read, False), (region.write, True))
            if activity is not None
        ]
        if allocation.birth.kind is not Kind.ALLOC:
            notes.append(
                (allocation.birth, Footprint(span_of((torch.uint8, (allocation.nbytes,), (1,), 0))), True)
            )
        for note in sorted(notes, key=lambda note: note[0].tick):
            self.add(*note)

    def conflict(
        self, activity: Activity[object], footprint: Footprint, writes: bool
    ) -> tuple[Activity[object], bool] | None:
        """The latest access that this one races with, and whether that is a write."""
        stream = activity.stream
        for (other, wrote), lane in list(self.lanes.items()):
            if other is stream or not (writes or wrote) or not _same_process(stream, other):
                continue
            if stream.follows(other, _last_tick(lane)):
                continue
            start, stop = footprint.span[:2]
            near = [each for each in list(lane) if each.span.start < stop and start < each.span.stop]
            for touched in reversed(near):
                earlier = lane.get(touched)
                if earlier and not stream.follows(other, earlier.tick) and footprint.overlaps(touched):
                    return earlier, wrote
        return None

    def add(self, activity: Activity[object], footprint: Footprint, writes: bool) -> None:
        if 0 in footprint.span.shape:
            return
        stream = activity.stream
        for (other, wrote), lane in list(self.lanes.items()):
            # Whatever would race with an access that this one repeats and follows races with this one too.
            earlier = lane.get(footprint)
            if earlier and writes >= wrote and stream.follows(other, earlier.tick):
                lane.pop(footprint, None)
            if _last_tick(lane) <= other.finished:
                self.lanes.pop((other, wrote), None)
        lane = self.lanes.setdefault((stream, writes), {})
        lane[footprint] = activity
        if len(lane) > _MAX_ACCESSES:
            lane.pop(next(iter(lane)), None)
        if footprint.selection:
            for old in [each for each in list(lane) if each.selection][:-_MAX_SELECTIONS]:
                lane.pop(old, None)

    def unprotected(self, owner: Timeline) -> list[Activity[object]]:
        """The accesses that neither the order of `owner` nor `record_stream` would make a reuse wait for."""
        guards = (owner, *self.recorded)
        found = []
        for (stream, _), lane in list(self.lanes.items()):
            last = next(reversed(lane.values()), None)
            if (
                last
                and _same_process(owner, stream)
                and not any(each.follows(stream, last.tick) for each in guards)
            ):
                found.append(last)
        return found


def _last_tick(lane: dict[Footprint, Activity[object]]) -> int:
    return next(reversed(lane.values())).tick if lane else 0


def _same_process(first: Timeline, second: Timeline) -> bool:
    """In-process ranks can reach one tensor through a closure, where real ones would each have a copy."""
    return first.allocator.process is second.allocator.process
