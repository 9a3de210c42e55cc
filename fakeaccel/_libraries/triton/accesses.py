"""The bytes that one launch reads and writes, which only its pointers tell."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import numpy as np
import torch

from fakeaccel._bridge.sites import Site, describe, user_site
from fakeaccel._errors import FakeAccelError
from fakeaccel._machine.adoption import allocation_at
from fakeaccel._machine.memory import Allocation, Array, Region
from fakeaccel._machine.regions import new_region, region_of
from fakeaccel._machine.tensors import Geometry


def _line_of_kernel() -> Site:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("fakeaccel.", "triton.")):
        frame = frame.f_back
    return user_site(frame)


class _Touched:
    """Which elements of an allocation have been read, or which written."""

    def __init__(self, allocation: Allocation, dtype: torch.dtype) -> None:
        self.allocation, self.dtype = allocation, dtype
        self._flags = np.zeros(allocation.host.untyped_storage().nbytes() // dtype.itemsize + 1, bool)
        self._start, self._stop = len(self._flags), 0

    def add(self, offsets: Array, size: int) -> None:
        for part in range(0, size, self.dtype.itemsize):
            elements = (offsets + part) // self.dtype.itemsize
            self._flags[elements] = True
            self._start = min(self._start, int(elements.min()))
            self._stop = max(self._stop, int(elements.max()) + 1)

    def geometries(self) -> Iterator[Geometry]:
        """One for each series of equal runs at equal distances, such as some columns of a matrix."""
        edges = np.diff(self._flags[self._start : self._stop], prepend=False, append=False).nonzero()[0]
        starts, lengths = (edges[::2] + self._start).tolist(), (edges[1::2] - edges[::2]).tolist()
        first = 0
        while first < len(starts):
            stop = first + 1
            step = starts[stop] - starts[first] if stop < len(starts) else 0
            while (
                stop < len(starts)
                and lengths[stop] == lengths[first]
                and starts[stop] - starts[stop - 1] == step
            ):
                stop += 1
            yield self.dtype, torch.Size((stop - first, lengths[first])), (step, 1), starts[first]
            first = stop


class Accesses:
    def __init__(self, kernel: str, tensors: list[torch.Tensor]) -> None:
        self._kernel = kernel
        # The start and end of each storage, with its allocation unless it is pinned, and its dtype.
        self._storages: list[tuple[int, int, Allocation | None, torch.dtype]] = []
        self._touched: dict[tuple[int, bool], _Touched] = {}
        for tensor in tensors:
            if tensor.is_cpu:
                self._add(tensor, None)
            elif tensor.numel():
                region = region_of(tensor)
                self._add(region.host, region.allocation)

    def _add(self, host: torch.Tensor, allocation: Allocation | None) -> None:
        storage = (allocation.host if allocation else host).untyped_storage()
        start = storage.data_ptr()
        self._storages.append((start, start + storage.nbytes(), allocation, host.dtype))

    def note(self, addresses: Array, size: int, written: bool) -> None:
        """Note an access of `size` bytes at each address, before the interpreter follows it unchecked."""
        while addresses.size:
            start, stop, allocation, dtype = self._storage_at(int(addresses.min()), size, written)
            inside = addresses <= stop - size
            if allocation is not None:
                if (start, written) not in self._touched:
                    self._touched[start, written] = _Touched(allocation, dtype)
                self._touched[start, written].add((addresses[inside] - start).astype(np.int64), size)
            addresses = addresses[~inside]

    def _storage_at(
        self, address: int, size: int, written: bool
    ) -> tuple[int, int, Allocation | None, torch.dtype]:
        for storage in self._storages:
            if storage[0] <= address <= storage[1] - size:
                return storage
        if allocation := allocation_at(address):  # a pointer that the kernel has loaded from a table
            self._add(allocation.host, allocation)
            if address <= self._storages[-1][1] - size:
                return self._storages[-1]
        raise FakeAccelError(
            f"The Triton kernel `{self._kernel}` {'writes' if written else 'reads'} memory that belongs to "
            f"no tensor: an illegal memory access.\n  at {describe(_line_of_kernel())}\n"
            "Check its offsets, and mask those past the end."
        )

    def regions(self, *, written: bool) -> list[Region]:
        return [
            touched.allocation.regions.get(geometry) or new_region(touched.allocation, geometry)
            for (_, writes), touched in self._touched.items()
            if writes == written
            for geometry in touched.geometries()
        ]
