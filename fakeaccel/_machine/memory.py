"""Device memory: who holds which bytes."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from fakeaccel._bridge.heap import LARGE, trimmer
from fakeaccel._bridge.sites import describe, user_site
from fakeaccel._machine.activity import FREE, Activity

if TYPE_CHECKING:
    from fakeaccel._machine.state import Context, Machine
    from fakeaccel._machine.streams import Timeline

Array = np.ndarray[Any, Any]
# How a tensor lies over its storage: dtype, shape, strides and offset.
Geometry = tuple[torch.dtype, tuple[int, ...], tuple[int, ...], int]


class Request(NamedTuple):
    """What an allocation asks for."""

    nbytes: int
    dtype: torch.dtype


class Region:
    """The bytes of one tensor, with the CPU tensor through which kernels reach them.

    For host memory, `allocation` and `index` are None, and `host` is the user's own tensor.
    """

    __slots__ = ("allocation", "geometry", "host", "index", "read", "sole_stream", "write")

    def __init__(
        self, allocation: Allocation | None, index: int | None, geometry: Geometry, host: torch.Tensor
    ) -> None:
        self.allocation = allocation
        self.index = index
        self.geometry = geometry
        self.host = host
        # Kept here for the race check: the only stream to have touched the allocation, and its last accesses.
        self.sole_stream: Timeline | None = None
        self.read: Activity | None = None
        self.write: Activity | None = None


class Allocation(weakref.ref[torch.UntypedStorage]):
    """The bytes behind one device storage. It refers to that storage weakly, and is freed with it.

    `Allocator.admit` sets the fields: a constructor in Python would slow every kernel.
    """

    __slots__ = ("array", "birth", "geometry", "history", "host", "nbytes", "on_free", "regions", "stream")

    # Owns the bytes, and keeps torch from ever moving them. A pointwise result gets it when first used.
    array: Array | None
    host: torch.Tensor  # a CPU tensor over the same bytes
    geometry: Geometry | None  # that of `host`
    nbytes: int
    stream: Timeline  # the one it was allocated on
    birth: Activity  # the kernel or copy that made and filled it, or the bare allocation
    regions: dict[Geometry, Region]
    history: Any  # kept here for the race check; None until that sets it
    on_free: Callable[[Allocation], None] | None  # called from a finalizer, so it must not raise

    __hash__ = object.__hash__
    __eq__ = object.__eq__


class Pool:
    """The memory of one device, which all the ranks of its node draw on."""

    __slots__ = ("allocators", "used")

    def __init__(self) -> None:
        self.used = 0
        self.allocators: weakref.WeakSet[Allocator] = weakref.WeakSet()


class Allocator:
    """One process's share of one device's memory. It caches nothing, so its figures are exact."""

    def __init__(self, machine: Machine, context: Context, pool: Pool, device: torch.device) -> None:
        self.machine = machine
        self.context = context
        self.pool = pool
        self.device = device
        self.index: int = device.index
        self.fraction = 1.0
        self.live: set[Allocation] = set()
        self.allocated = self.peak = self.count = self.peak_count = 0
        self.reset_totals()
        pool.allocators.add(self)

    def reset_peak(self) -> None:
        self.peak, self.peak_count = self.allocated, self.count

    def reset_totals(self) -> None:
        self.freed_bytes = self.freed_count = self.refusals = 0
        self._bytes_at_reset, self._count_at_reset = self.allocated, self.count

    @property
    def total_bytes(self) -> int:
        return self.allocated + self.freed_bytes - self._bytes_at_reset

    @property
    def total_count(self) -> int:
        return self.count + self.freed_count - self._count_at_reset

    def check_room(self, nbytes: int) -> None:
        capacity = self.machine.capacity
        if nbytes and (
            self.pool.used + nbytes > capacity or self.allocated + nbytes > capacity * self.fraction
        ):
            raise self.out_of_memory(f"Tried to allocate {format_bytes(nbytes)}")

    def admit(
        self,
        storage: torch.UntypedStorage,
        array: Array | None,
        host: torch.Tensor,
        geometry: Geometry | None,
        nbytes: int,
        birth: Activity,
    ) -> None:
        """Charge for the bytes of `storage` until it dies, if there is room for them."""
        if self.pool.used + nbytes > self.machine.capacity or self.fraction < 1.0:
            self.check_room(nbytes)
        allocation = storage.allocation = Allocation(storage, release)  # type: ignore[attr-defined]
        allocation.array = array
        allocation.host = host
        allocation.geometry = geometry
        allocation.nbytes = nbytes
        allocation.birth = birth
        allocation.stream = birth.stream
        allocation.regions = {}
        allocation.history = allocation.on_free = None
        self.live.add(allocation)
        if nbytes:
            self.pool.used += nbytes
            self.allocated += nbytes
            self.count += 1
            if self.count > self.peak_count:
                self.peak_count = self.count
            if self.allocated > self.peak:
                self.peak = self.allocated

    def transfer(self, allocation: Allocation, storage: torch.UntypedStorage) -> None:
        """Tie the bytes of a new allocation to the life of another storage."""
        self.live.remove(allocation)
        self.admit(storage, allocation.array, allocation.host, allocation.geometry, 0, allocation.birth)
        storage.allocation.nbytes = allocation.nbytes  # type: ignore[attr-defined]

    def out_of_memory(self, attempt: str) -> torch.OutOfMemoryError:
        self.refusals += 1
        capacity = self.machine.capacity
        limit = f", of which this process may use {self.fraction:.0%}" if self.fraction < 1 else ""
        others = self.pool.used - self.allocated
        shared = f" Others that share the device hold {format_bytes(others)}." if others else ""
        live = [each for allocator in self.pool.allocators for each in list(allocator.live)]
        return torch.OutOfMemoryError(
            f"{self.device.type.upper()} out of memory. {attempt} at {describe(user_site())}\n"
            f"{self.device} has a total capacity of {format_bytes(capacity)}{limit}, "
            f"and {format_bytes(max(capacity - self.pool.used, 0))} is free.{shared} "
            "The largest live allocations:\n" + (largest(live) or "  none")
        )


def release(allocation: Allocation) -> None:
    """Give an allocation's bytes back. It is the finalizer of the storage."""
    allocator = allocation.stream.allocator
    try:
        allocator.live.remove(allocation)
    except KeyError:  # a resize has released it already
        return
    if nbytes := allocation.nbytes:
        allocator.pool.used -= nbytes
        allocator.allocated -= nbytes
        allocator.count -= 1
        allocator.freed_bytes += nbytes
        allocator.freed_count += 1
    if allocation.on_free:
        allocation.on_free(allocation)
    if FREE.before or FREE.after:
        FREE.end(FREE.begin("free", allocation.stream, detail=Request(nbytes, allocation.host.dtype)))
    # Regions refer back to their allocation, and the bytes must not wait for the garbage collector.
    allocation.regions.clear()
    del allocation.array, allocation.host
    if nbytes >= LARGE and trimmer:
        trimmer.note_freed(nbytes)


def is_host_out_of_memory(error: RuntimeError) -> bool:
    return "DefaultCPUAllocator" in str(error)


def largest(allocations: list[Allocation], limit: int = 5) -> str:
    """A table of the user's lines that hold the most memory among `allocations`."""
    sizes = collections.defaultdict(list)
    for allocation in allocations:
        if allocation.nbytes:
            sizes[allocation.birth.site].append(allocation.nbytes)
    lines: dict[str, list[int]] = collections.defaultdict(list)
    for site, each in sizes.items():
        lines[describe(site)] += each
    ranked = sorted(lines.items(), key=lambda item: (-sum(item[1]), item[0]))[:limit]
    return "\n".join(
        f"  {format_bytes(sum(each)):>10} in {len(each)} tensor{'s' * (len(each) > 1)}  {line}"
        for line, each in ranked
    )


def format_bytes(nbytes: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= size:
            return f"{nbytes / size:.2f} {unit}"
    return f"{nbytes} bytes"
