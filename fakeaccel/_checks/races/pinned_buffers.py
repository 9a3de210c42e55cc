"""The pending copies of one pinned storage, with the poison and snapshots that stand for them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from fakeaccel._bridge.sites import user_site
from fakeaccel._checks.races import reuse, wording
from fakeaccel._checks.races.spans import Span
from fakeaccel._errors import StreamRaceError
from fakeaccel._machine.activity import Activity
from fakeaccel._machine.storages import poison_byte


class Transfer:
    """One pending copy, seen from its host side."""

    __slots__ = ("activity", "bytes", "poison", "snapshot", "span", "values", "writes")

    def __init__(self, activity: Activity[object], span: Span, dtype: torch.dtype) -> None:
        self.activity = activity
        self.span = span
        self.bytes = span.array()  # valid only while the storage lives and has not moved
        self.writes = activity.name == "d2h"
        self.poison = int.from_bytes([poison_byte(dtype)] * self.bytes.itemsize, "little")
        self.values: np.ndarray[Any, Any] | None = None  # what the poison stands in for
        self.snapshot: np.ndarray[Any, Any] | None = None  # the bytes as we left them

    @property
    def is_complete(self) -> bool:
        return self.activity.tick <= self.activity.stream.finished

    def check_untouched(self) -> None:
        if self.snapshot is not None and not np.array_equal(self.snapshot, self.bytes):
            self.snapshot = None
            raise self.race("between these lines, the host wrote", "found")

    def race(self, culprit: str, label: str) -> StreamRaceError:
        reuse.ignore_pending_work()
        activity = self.activity
        module = f"torch.{activity.stream.allocator.device.type}"
        return wording.race(
            f"{culprit} pinned memory that a non_blocking copy on {activity.stream} "
            f"may still be {wording.gerund(self.writes)}",
            [(wording.noun(self.writes), activity.site), (label, user_site())],
            f"Wait for the copy first, with {module}.synchronize() or an event's synchronize().",
        )


class Buffer:
    """A pinned storage that has copies pending. It must not keep that storage alive."""

    def __init__(self, place: tuple[int, int]) -> None:
        self.place = place
        self.transfers: list[Transfer] = []
        self.start = self.stop = 0  # bounds of them all, which spare a loop over rows any search
        self.guarded: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def overlapping(self, span: Span) -> list[Transfer]:
        if span.stop <= self.start or span.start >= self.stop:
            return []
        return [each for each in self.transfers if each.span.overlaps(span)]

    def transitively_overlapping(self, spans: Iterable[Span]) -> list[Transfer]:
        """The transfers that share bytes with `spans`, or with one that does."""
        found: dict[Transfer, None] = {}
        frontier = list(spans)
        while frontier:
            fresh = [each for each in self.overlapping(frontier.pop()) if each not in found]
            found.update(dict.fromkeys(fresh))
            frontier += [each.span for each in fresh]
        return list(found)

    def add(self, transfer: Transfer) -> None:
        span, stream = transfer.span, transfer.activity.stream
        group = self.transitively_overlapping([span])
        for each in group:
            if each.span == span and each.writes == transfer.writes and each.activity.stream is stream:
                self.transfers.remove(each)
                group.remove(each)
                break
        self.start = min(self.start, span.start) if self.transfers else span.start
        self.stop = max(self.stop, span.stop)
        self.transfers.append(transfer)
        poison_and_snapshot([*group, transfer])

    def drop_complete(self, everything: bool) -> None:
        if everything or all(each.is_complete for each in self.transfers):
            restore_values(self.transfers)
            self.transfers = []
            return
        group = self.transitively_overlapping(each.span for each in self.transfers if each.is_complete)
        restore_values(group)
        self.transfers = [each for each in self.transfers if not each.is_complete]
        poison_and_snapshot([each for each in group if not each.is_complete])


def poison_and_snapshot(group: list[Transfer]) -> None:
    """Hide what the downloads wrote under poison, and note how every transfer's bytes are left."""
    downloads = [each for each in group if each.writes]
    for each in downloads:
        each.values = each.bytes.copy()
    for each in downloads:
        each.bytes.fill(each.poison)
    for each in group:
        each.snapshot = each.bytes.copy()


def restore_values(group: list[Transfer]) -> None:
    """Put the real values back."""
    for each in group:
        if each.values is not None:
            each.bytes[...] = each.values
        each.values = each.snapshot = None
