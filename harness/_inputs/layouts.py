"""Ways to lay the same values out in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Layout(NamedTuple):
    strides: tuple[int, ...]
    offset: int = 0
    conj: bool = False
    neg: bool = False


Shape = Sequence[int]


def _dense(shape: Shape, innermost_first: Sequence[int], step: int = 1, padding: int = 0) -> tuple[int, ...]:
    strides = [0] * len(shape)
    for dim in innermost_first:
        strides[dim] = step
        step *= max(shape[dim], 1) + padding
    return tuple(strides)


def _row_major(shape: Shape, step: int = 1, padding: int = 0) -> tuple[int, ...]:
    return _dense(shape, range(len(shape))[::-1], step, padding)


def _long_dims(shape: Shape) -> list[int]:
    return [dim for dim, size in enumerate(shape) if size > 1]


def contiguous(shape: Shape) -> Layout:
    return _contiguous(tuple(shape))


@functools.lru_cache(maxsize=1024)
def _contiguous(shape: tuple[int, ...]) -> Layout:
    return Layout(_row_major(shape))


def _offset(shape: Shape) -> Layout:
    return Layout(_row_major(shape), 3)  # odd, so that it is not aligned either


def _sliced(shape: Shape) -> Layout | None:
    return Layout(_row_major(shape, step=2), 1) if _long_dims(shape) else None


def _padded(shape: Shape) -> Layout | None:
    """Contiguous rows with gaps between them, as in a column slice of a matrix."""
    return Layout(_row_major(shape, padding=2)) if len(_long_dims(shape)) > 1 else None


def _transposed(shape: Shape) -> Layout | None:
    if len(long := _long_dims(shape)) < 2:
        return None
    order = list(range(len(shape)))
    order[long[-1]], order[long[-2]] = long[-2], long[-1]
    return Layout(_dense(shape, order[::-1]))


def _reversed(shape: Shape) -> Layout | None:
    return Layout(_dense(shape, range(len(shape)))) if len(_long_dims(shape)) > 2 else None


def _channels_last(shape: Shape) -> Layout | None:
    if len(shape) not in (4, 5) or shape[1] < 2 or max(shape[2:]) < 2:
        return None
    return Layout(_dense(shape, [1, *range(len(shape) - 1, 1, -1), 0]))


def _odd_unit_stride(shape: Shape) -> Layout | None:
    """Still contiguous: the stride of a dimension of size 1 may be anything."""
    if 1 not in shape or not _long_dims(shape):
        return None
    pairs = zip(shape, _row_major(shape), strict=True)
    return Layout(tuple(step if size != 1 else 1 if step != 1 else 7 for size, step in pairs))


def _expanded_along(choose: Callable[[list[int]], list[int]]) -> Callable[[Shape], Layout | None]:
    def layout(shape: Shape) -> Layout | None:
        if not (long := _long_dims(shape)):
            return None
        repeated = choose(long)
        strides = _row_major([1 if dim in repeated else size for dim, size in enumerate(shape)])
        return Layout(tuple(0 if dim in repeated else step for dim, step in enumerate(strides)))

    return layout


# Each gives None for a shape that it would not make awkward.
WRITABLE: dict[str, Callable[[Shape], Layout | None]] = {
    "offset": _offset,
    "sliced": _sliced,
    "padded": _padded,
    "transposed": _transposed,
    "reversed": _reversed,
    "channels_last": _channels_last,
    "odd_unit_stride": _odd_unit_stride,
}
EXPANDED: dict[str, Callable[[Shape], Layout | None]] = {
    "expanded": _expanded_along(lambda long: long[:1]),
    "expanded_inner": _expanded_along(lambda long: long[-1:]),
    "expanded_fully": _expanded_along(lambda long: long),
}
LAYOUTS: dict[str, Callable[[Shape], Layout | None]] = {"contiguous": contiguous, **WRITABLE, **EXPANDED}
