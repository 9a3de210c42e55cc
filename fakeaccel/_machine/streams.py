"""Streams as logical clocks: work runs at once, and only its order is kept."""

from __future__ import annotations

import bisect
from collections.abc import Iterable

import torch

from fakeaccel._machine.allocator import Allocator

# A point in the work of some streams: everything up to these ticks. An event records one.
Mark = dict["Timeline", int]


class Timeline:
    """One stream of one device in one process. Each activity on it takes the next tick."""

    __slots__ = ("__weakref__", "allocator", "finished", "id", "index", "label", "priority", "seen", "tick")

    def __init__(self, allocator: Allocator, id: int, priority: int = 0, label: str = "") -> None:
        self.allocator = allocator
        self.index = allocator.index
        self.id = id
        self.priority = priority
        self.label = label or f"stream {id}"
        self.tick = 0
        self.finished = 0  # the last tick that the host has seen complete
        self.seen: Mark = {}  # the work of other streams that this one has waited for

    def __repr__(self) -> str:
        return f"{self.label} of {self.allocator.device}"

    def mark(self) -> Mark:
        """All the work that is complete once this stream's work so far is."""
        self.seen = {stream: tick for stream, tick in self.seen.items() if tick > stream.finished}
        return {**self.seen, self: self.tick}

    def wait(self, mark: Mark) -> None:
        """Order this stream's future work after `mark`."""
        seen = self.seen
        self.seen = seen | {
            stream: tick for stream, tick in mark.items() if stream is not self and tick > seen.get(stream, 0)
        }

    def follows(self, stream: Timeline, tick: int) -> bool:
        """Whether work queued here now starts only after `tick` of `stream` is complete."""
        return stream is self or tick <= stream.finished or tick <= self.seen.get(stream, 0)


def joined(marks: Iterable[Mark]) -> Mark:
    """The work that is complete once all of `marks` are."""
    total: Mark = {}
    for mark in marks:
        for stream, tick in mark.items():
            total[stream] = max(tick, total.get(stream, 0))
    return total


class StreamHistory:
    """Which streams were current when each of one thread's autograd nodes was made."""

    _LIMIT = 4096  # changes of stream that are remembered

    def __init__(self) -> None:
        self.starts: list[int] = []  # the sequence number of the first node after each change
        self.streams: list[dict[int, Timeline]] = []

    def since_last_change(self) -> list[Timeline]:
        """The streams, other than default ones, on which nodes have been made since the last `note`."""
        if self.starts and self.starts[-1] != torch.autograd._get_sequence_nr():  # type: ignore[attr-defined]
            return list(self.streams[-1].values())
        return []

    def note(self, streams: dict[int, Timeline]) -> None:
        start = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
        if self.starts and self.starts[-1] == start:
            del self.starts[-1], self.streams[-1]
        side = {index: stream for index, stream in streams.items() if stream.id}
        if side != (self.streams[-1] if self.streams else {}):
            self.starts.append(start)
            self.streams.append(side)
            del self.starts[: -self._LIMIT], self.streams[: -self._LIMIT]

    def at(self, sequence_nr: int) -> dict[int, Timeline]:
        """The current streams, other than default ones, for the node with this number."""
        position = bisect.bisect_right(self.starts, sequence_nr)
        return self.streams[position - 1] if position else {}
