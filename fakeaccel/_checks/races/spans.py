"""Which bytes a strided tensor covers, and whether two such sets meet."""

from __future__ import annotations

import functools
import math
import types
from typing import Any, NamedTuple

import numpy as np

from fakeaccel._machine.tensors import Geometry, extent

_MAX_WORK = 10**6  # candidate solutions that numpy tries before it gives up on two exotic layouts
_WORD = 8  # the bytes of numpy's widest integer


class Span(NamedTuple):
    """The bytes of a tensor: they lie from `start` up to `stop`, with gaps if its strides leave any."""

    start: int
    stop: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes

    def overlaps(self, other: Span) -> bool:
        if self.start >= other.stop or other.start >= self.stop or 0 in self.shape or 0 in other.shape:
            return False
        if self.start == other.start or self.strides == other.strides == (1,):
            return True
        # Only the distance matters, so a loop over columns or tiles asks the same few questions.
        shift = _WORD - min(self.start, other.start)
        return _interleaved_overlap(self.moved(shift), other.moved(shift))

    def moved(self, distance: int) -> Span:
        return Span(self.start + distance, self.stop + distance, *self[2:])

    def runs(self) -> tuple[int, list[tuple[int, int]]]:
        """The length of its runs of adjacent bytes, and the steps and counts by which they repeat."""
        length, repeats = self.itemsize, []
        for step, count in sorted(zip(self.strides, self.shape, strict=True)):
            if step <= length:
                length += step * (count - 1)
            else:
                repeats.append((step, count))
        return length, repeats

    def array(self) -> np.ndarray[Any, Any]:
        """The bytes as unsigned integers. Read them only if `start` is a live address."""
        word = min(self.itemsize, _WORD)
        interface = {
            "version": 3,
            "data": (self.start, False),
            "typestr": f"=u{word}",
            "shape": (*self.shape, self.itemsize // word),
            "strides": (*self.strides, word),
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def span_of(geometry: Geometry, address: int = _WORD) -> Span:
    """The span of a tensor whose storage is at `address`. numpy takes any but zero for a made-up one."""
    dtype, shape, strides, offset = geometry
    size = dtype.itemsize
    kept = [(length, step * size) for length, step in zip(shape, strides, strict=True) if length != 1]
    lengths, steps = zip(*kept, strict=True) if kept else ((), ())
    return Span(address + offset * size, address + extent(geometry), size, lengths, steps)


def run_of(start: int, stop: int) -> Span:
    """All the bytes from `start` up to `stop`."""
    return Span(start, stop, 1, (stop - start,), (1,))


def nbytes_of(geometry: Geometry) -> int:
    return math.prod(geometry[1]) * geometry[0].itemsize


@functools.lru_cache(maxsize=4096)
def _interleaved_overlap(first: Span, second: Span) -> bool:
    try:
        return bool(np.shares_memory(first.array(), second.array(), max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return False  # no alarm without proof
