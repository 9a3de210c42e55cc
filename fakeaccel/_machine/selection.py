"""The part of a region that a kernel with an index touches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fakeaccel._machine.tensors import Geometry

Integers = np.ndarray[Any, np.dtype[np.int64]]
Coordinates = dict[int, Integers]  # along each dimension that is indexed; they broadcast


class Selection:
    """The elements of one region that one kernel touches. They are worked out only on demand."""

    __slots__ = ("_locate", "_region", "indices")

    def __init__(
        self,
        allocation: object,
        geometry: Geometry,
        indices: int,
        locate: Callable[[tuple[int, ...]], Coordinates],
    ) -> None:
        self._region = id(allocation), geometry  # it must not keep the bytes alive
        self.indices = indices  # how many the kernel was given
        self._locate = locate

    def narrows(self, allocation: object, geometry: Geometry) -> bool:
        return self._region == (id(allocation), geometry)

    def blocks(self) -> tuple[Geometry, Integers]:
        """What an index of zero would select, and the distances in bytes to each block like it."""
        dtype, shape, strides, offset = geometry = self._region[1]
        shape, strides = tuple(shape) or (1,), strides or (1,)
        distances = np.zeros((), np.int64)
        try:
            coordinates = self._locate(shape)
            for dim, positions in coordinates.items():
                if np.any((positions < -shape[dim]) | (positions >= shape[dim])):
                    raise IndexError
                distances = distances + positions % max(shape[dim], 1) * strides[dim] * dtype.itemsize
        except (IndexError, TypeError, ValueError):  # the kernel itself says what is wrong with its index
            return geometry, np.zeros(0, np.int64)
        block = tuple(1 if dim in coordinates else length for dim, length in enumerate(shape))
        return (dtype, block, strides, offset), np.ravel(distances)
