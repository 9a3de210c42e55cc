"""The reads, or the writes, of one allocation that may still be running."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator

from fakeaccel._checks.races.footprints import Footprint, Scatter, bounds_of, overlap
from fakeaccel._checks.races.grid import Grid
from fakeaccel._machine.activity import Activity
from fakeaccel._machine.streams import Timeline

# How many a lane keeps. Forgetting an access can hide a race, but cannot invent one.
_MAX_ACCESSES = 8192
_SCATTERS_PER_STREAM = 32
_MAX_SCATTERS = 256

_FIRST_STEPS = 4  # of a search by order, before the grid is worth building
_NEIGHBOURS = 16  # that the grid may find around a tile that overlaps nothing
_LANES_PER_SWEEP = 2  # more than the one that an access can add


class _Lane:
    """Accesses of which each follows the one before, so that whatever follows the last follows them all."""

    __slots__ = ("accesses", "max_scatters", "scatters")

    def __init__(self) -> None:
        # The last access to each footprint, oldest first.
        self.accesses: collections.OrderedDict[Footprint, Activity[object]] = collections.OrderedDict()
        self.scatters: dict[Footprint, None] = {}
        self.max_scatters = 0

    @property
    def last(self) -> Activity[object]:
        return next(reversed(self.accesses.values()))


_Entry = tuple[Footprint, _Lane]


class AccessLog:
    """Accesses by their order, and by their place once there are many. A search takes the shorter way."""

    __slots__ = ("_after_all", "_grid", "_lanes")

    def __init__(self) -> None:
        self._lanes: collections.OrderedDict[Timeline, _Lane] = collections.OrderedDict()  # by last stream
        self._grid: Grid[_Entry] | None = None
        self._after_all: Activity[object] | None = None  # one that is known to follow every access

    def __len__(self) -> int:
        return sum(len(lane.accesses) for lane in self._lanes.values())

    def latest(self) -> list[Activity[object]]:
        """The last access of each lane."""
        return [lane.last for lane in self._lanes.values()]

    def conflict(self, activity: Activity[object], footprint: Footprint) -> Activity[object] | None:
        """An access to the same bytes that `activity` does not follow. Of one stream's, it is the latest."""
        stream, known = activity.stream, self._after_all
        if not self._lanes or (known and stream.follows(known.stream, known.tick)):
            return None
        found = None
        for touched, lane in self._suspects(activity, footprint):
            earlier = lane.accesses[touched]
            if (found and earlier.tick <= found.tick) or stream.follows(earlier.stream, earlier.tick):
                continue
            if same_process(stream, earlier.stream) and overlap(footprint, touched):
                found = earlier
        return found

    def _suspects(self, activity: Activity[object], footprint: Footprint) -> list[_Entry]:
        """Search by order and by place in turn, with growing limits, until one of them comes to its end."""
        limit = _FIRST_STEPS
        while True:
            steps = list(itertools.islice(self._unordered(activity.stream), limit))
            if len(steps) < limit:
                if not (unordered := [each for each in steps if each]):
                    self._after_all = activity
                return unordered
            most = max(limit // 2, _NEIGHBOURS)  # of two long searches, that by order shortens the next one
            near = list(itertools.islice(self._by_place().near(bounds_of(footprint)), most))
            if len(near) < most:
                return near
            limit *= 16

    def _unordered(self, stream: Timeline) -> Iterator[_Entry | None]:
        """The accesses that `stream` does not follow. None is a step of the search that found none."""
        for lane in self._lanes.values():
            for touched, earlier in reversed(lane.accesses.items()):
                if stream.follows(earlier.stream, earlier.tick):
                    yield None
                    break
                yield touched, lane

    def _by_place(self) -> Grid[_Entry]:
        if self._grid is None:
            grid: Grid[_Entry] = Grid()
            for lane in self._lanes.values():
                for touched in lane.accesses:
                    grid.add(bounds_of(touched), (touched, lane))
            self._grid = grid
        return self._grid

    def add(self, activity: Activity[object], footprint: Footprint) -> None:
        known = self._after_all
        self._after_all = activity if known and activity.stream.follows(known.stream, known.tick) else None
        lane = self._lane_for(activity.stream)
        if self._grid is not None and footprint not in lane.accesses:
            self._grid.add(bounds_of(footprint), (footprint, lane))
        lane.accesses[footprint] = activity
        lane.accesses.move_to_end(footprint)
        self._lanes[activity.stream] = lane
        if isinstance(footprint, Scatter):
            lane.scatters[footprint] = None
            if len(lane.scatters) > lane.max_scatters:
                self._forget(lane, next(iter(lane.scatters)))
        while len(lane.accesses) > 1:
            touched, oldest = next(iter(lane.accesses.items()))
            if oldest.tick > oldest.stream.finished and len(lane.accesses) <= _MAX_ACCESSES:
                break
            self._forget(lane, touched)

    def _lane_for(self, stream: Timeline) -> _Lane:
        """Take out the stream's own lane, or else one that it can continue. Finished ones go on the way."""
        own = self._lanes.pop(stream, None)
        lane = own
        for other in list(itertools.islice(self._lanes, _LANES_PER_SWEEP)):
            tick = self._lanes[other].last.tick
            if tick <= other.finished:
                finished = self._lanes.pop(other)
                for touched in list(finished.accesses):
                    self._forget(finished, touched)
            elif lane is None and stream.follows(other, tick):
                lane = self._lanes.pop(other)
            else:
                self._lanes.move_to_end(other)
        lane = lane or _Lane()
        if lane is not own:
            lane.max_scatters = min(lane.max_scatters + _SCATTERS_PER_STREAM, _MAX_SCATTERS)
        return lane

    def _forget(self, lane: _Lane, footprint: Footprint) -> None:
        del lane.accesses[footprint]
        lane.scatters.pop(footprint, None)
        if self._grid is not None:
            self._grid.remove(bounds_of(footprint), (footprint, lane))


def same_process(first: Timeline, second: Timeline) -> bool:
    """In-process ranks can reach one tensor through a closure, where real ones would each have a copy."""
    return first.allocator.process is second.allocator.process
