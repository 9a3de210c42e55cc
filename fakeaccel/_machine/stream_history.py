"""Which streams were current when autograd's nodes were made. On a Python device, a node does not know."""

from __future__ import annotations

import bisect
import threading
from typing import TypeVar

import torch

from fakeaccel._machine.streams import Timeline

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_MAX_CHANGES = 4096  # of one thread's streams
_MAX_RECENT = 32  # threads, and streams, of one process

_lock = threading.RLock()  # a backward pass reads the histories of other threads


def next_sequence_nr() -> int:
    """The number of the next node that this thread makes. Each thread counts from zero."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


class StreamHistory:
    """Which streams were current when each of one thread's autograd nodes was made."""

    def __init__(self) -> None:
        self.starts: list[int] = []  # the sequence number of the first node after each change
        self.streams: list[dict[int, Timeline]] = []

    def since_last_change(self) -> list[Timeline]:
        """The streams, other than default ones, on which nodes have been made since the last `note`."""
        if self.starts and self.starts[-1] != next_sequence_nr():
            return list(self.streams[-1].values())
        return []

    def note(self, streams: dict[int, Timeline]) -> None:
        start = next_sequence_nr()
        side = {index: stream for index, stream in streams.items() if stream.id}
        with _lock:
            if self.starts and self.starts[-1] == start:
                del self.starts[-1], self.streams[-1]
            if side != (self.streams[-1] if self.streams else {}):
                self.starts.append(start)
                self.streams.append(side)
                del self.starts[:-_MAX_CHANGES], self.streams[:-_MAX_CHANGES]

    def at(self, sequence_nr: int) -> dict[int, Timeline]:
        """The current streams, other than default ones, for the node with this number."""
        with _lock:
            position = bisect.bisect_right(self.starts, sequence_nr)
            return self.streams[position - 1] if position else {}


class GraphMakers:
    """The threads of one process that have lately used streams other than default ones."""

    def __init__(self) -> None:
        self.histories: dict[StreamHistory, None] = {}  # the latest last
        self._last_on: dict[Timeline, StreamHistory] = {}  # the last to have made nodes on each stream
        self._first: StreamHistory | None = None
        self.are_several = False  # whether more than one thread has chosen streams, even default ones

    def note(self, history: StreamHistory, streams: dict[int, Timeline]) -> None:
        """Note that the calling thread, whose `history` it is, has made `streams` its current ones."""
        with _lock:
            self._first = self._first or history
            self.are_several |= history is not self._first
            for stream in history.since_last_change():
                _put_last(self._last_on, stream, history)
            history.note(streams)
            if history.starts:
                _put_last(self.histories, history, None)
            else:
                self.histories.pop(history, None)

    def other_histories(self, own: StreamHistory) -> list[StreamHistory]:
        """The latest first."""
        with _lock:
            return [each for each in reversed(self.histories) if each is not own]

    def other_streams(self, own: StreamHistory) -> list[Timeline]:
        """The streams on which another thread was the last to make nodes."""
        with _lock:
            return [stream for stream, history in self._last_on.items() if history is not own]


def _put_last(recent: dict[_Key, _Value], key: _Key, value: _Value) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > _MAX_RECENT:
        del recent[next(iter(recent))]
