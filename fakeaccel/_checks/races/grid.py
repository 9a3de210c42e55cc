"""A spatial index: which of many spans may overlap another."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from fakeaccel._checks.races.spans import Span

_Item = TypeVar("_Item")
_Ranges = list[tuple[int, int]]  # of positions along one axis, with both ends

_ADDRESS_SPACE = 2**64


class _Axis(NamedTuple):
    """Addresses modulo `period`, such as the row of a matrix, in cells of `size` bytes."""

    period: int
    size: int  # a power of two, and at least what a span on this axis covers of each period

    def position_of(self, address: int) -> int:
        return address % self.period // self.size

    def ranges_near(self, span: Span) -> _Ranges:
        """Where a span on this axis can start if it overlaps `span`."""
        width = _width(span, self.period)
        if width + self.size > self.period:
            return [(0, self.period)]
        first, last = span.start - self.size + 1, span.start + width - 1
        if first // self.period == last // self.period:
            return [(self.position_of(first), self.position_of(last))]
        return [(0, self.position_of(last)), (self.position_of(first), self.period)]


class _Node(Generic[_Item]):
    """The cells at some positions along the first axes. After the last axis it is one cell."""

    __slots__ = ("children", "items", "positions")

    def __init__(self) -> None:
        self.positions: list[int] = []  # of the children, sorted
        self.children: dict[int, _Node[_Item]] = {}
        self.items: dict[_Item, None] = {}

    def child_at(self, position: int) -> _Node[_Item]:
        if position not in self.children:
            self.children[position] = _Node()
            bisect.insort(self.positions, position)
        return self.children[position]

    def remove(self, path: Sequence[int], item: _Item) -> bool:
        """Returns whether that leaves it empty."""
        if not path:
            del self.items[item]
        elif self.children[path[0]].remove(path[1:], item):
            del self.children[path[0]], self.positions[bisect.bisect_left(self.positions, path[0])]
        return not (self.items or self.children)

    def cells(self, ranges: Sequence[_Ranges]) -> Iterator[dict[_Item, None]]:
        positions, rest = self.positions, ranges[1:]
        for first, last in ranges[0]:
            for index in range(bisect.bisect_left(positions, first), bisect.bisect_right(positions, last)):
                child = self.children[positions[index]]
                yield from child.cells(rest) if rest else (child.items,)


class Grid(Generic[_Item]):
    """A hierarchical grid, with an axis for a span's address and one for each period of its gaps.

    So the rows of a matrix fall in different cells, and so do its columns, whose extents all overlap.
    """

    def __init__(self) -> None:
        self._roots: dict[tuple[_Axis, ...], _Node[_Item]] = {}

    def add(self, span: Span, item: _Item) -> None:
        axes = _axes_of(span.moved(-span.start))
        node = self._roots.get(axes) or self._roots.setdefault(axes, _Node())
        for axis in axes:
            node = node.child_at(axis.position_of(span.start))
        node.items[item] = None

    def remove(self, span: Span, item: _Item) -> None:
        axes = _axes_of(span.moved(-span.start))
        if self._roots[axes].remove([axis.position_of(span.start) for axis in axes], item):
            del self._roots[axes]

    def cells_near(self, span: Span) -> Iterator[dict[_Item, None]]:
        """The cells with every item that overlaps `span`, among others. Each has its oldest first."""
        for axes, root in self._roots.items():
            yield from root.cells([axis.ranges_near(span) for axis in axes])

    def near(self, span: Span) -> Iterator[_Item]:
        for cell in self.cells_near(span):
            yield from cell


@functools.lru_cache(maxsize=1024)
def _axes_of(span: Span) -> tuple[_Axis, ...]:
    steps = [step for step, _ in span.runs()[1]]
    periods = {_ADDRESS_SPACE, *(math.gcd(*steps[position:]) for position in range(len(steps)))}
    return tuple(
        _Axis(period, 1 << (width - 1).bit_length())
        for period in sorted(periods, reverse=True)
        if (width := _width(span, period)) < period
    )


def _width(span: Span, period: int) -> int:
    """The length of a range that holds all its bytes, modulo `period`."""
    width = span.itemsize
    for length, step in zip(span.shape, span.strides, strict=True):
        width += (length - 1) * (step % period)
    return width
