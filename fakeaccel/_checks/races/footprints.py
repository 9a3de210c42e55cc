"""The bytes of an allocation that one access touches."""

from __future__ import annotations

import functools

import numpy as np

from fakeaccel._checks.races.spans import Span, span_of
from fakeaccel._machine.memory import Allocation
from fakeaccel._machine.selection import Integers, Selection
from fakeaccel._machine.tensors import Geometry

_FEW_INDICES = 8  # up to this many, each block that an index selects counts as an access of its own

_span_of = functools.lru_cache(maxsize=1024)(span_of)


class Scatter:
    """The blocks that a long index selects inside `span`. They are worked out only if a race is suspected."""

    def __init__(self, span: Span, selection: Selection) -> None:
        self.span = span
        self._selection = selection

    @functools.cached_property
    def blocks(self) -> tuple[Span, Integers]:
        block, distances = self._selection.blocks()
        return _span_of(block), distances

    @functools.cached_property
    def pattern(self) -> tuple[tuple[Span, Span], frozenset[int]]:
        """Its tensor with the shape of a block, and which blocks it has."""
        block, distances = self.blocks
        return (self.span, block), frozenset(distances.tolist())


Footprint = Span | Scatter


def footprints_of(selection: Selection | None, allocation: Allocation, geometry: Geometry) -> list[Footprint]:
    span = _span_of(geometry)
    if 0 in span.shape:
        return []
    if selection is None or not selection.narrows(allocation, geometry):
        return [span]
    scatter = Scatter(span, selection)
    if selection.indices > _FEW_INDICES:
        return [scatter]
    block, distances = scatter.blocks
    return [block.moved(distance) for distance in dict.fromkeys(distances.tolist())]


def bounds_of(footprint: Footprint) -> Span:
    return footprint.span if isinstance(footprint, Scatter) else footprint


def overlap(first: Footprint, second: Footprint) -> bool:
    if isinstance(first, Scatter) and isinstance(second, Scatter) and first.pattern[0] == second.pattern[0]:
        return not first.pattern[1].isdisjoint(second.pattern[1])
    if not bounds_of(first).overlaps(bounds_of(second)):
        return False
    if isinstance(first, Span) and isinstance(second, Span):
        return True
    return _runs_meet(*_runs(first), *_runs(second))


def _runs(footprint: Footprint) -> tuple[Integers, int]:
    """The sorted starts of its runs of adjacent bytes, and their length."""
    block, starts = footprint.blocks if isinstance(footprint, Scatter) else (footprint, np.zeros(1, np.int64))
    length, repeats = block.runs()
    for step, count in repeats:
        starts = np.add.outer(starts, np.arange(count) * step).ravel()
    return np.sort(starts + block.start), length


def _runs_meet(starts: Integers, length: int, other_starts: Integers, other_length: int) -> bool:
    ended_before = other_starts.searchsorted(starts - other_length, "right")
    begun_before_end = other_starts.searchsorted(starts + length)
    return bool(np.any(ended_before < begun_before_end))
