"""The life of an allocation, from the storage that gains it to the finalizer that frees it."""

from __future__ import annotations

import torch

from fakeaccel._bridge.heap import LARGE, trimmer
from fakeaccel._machine.activity import Activity, Request
from fakeaccel._machine.allocator import SMALL
from fakeaccel._machine.memory import Allocation, Array
from fakeaccel._machine.state import channels
from fakeaccel._machine.tensors import Geometry


def admit(
    storage: torch.UntypedStorage,
    array: Array | None,
    host: torch.Tensor,
    geometry: Geometry | None,
    nbytes: int,
    birth: Activity[object],
) -> None:
    """Charge for the bytes of `storage` until it dies, if there is room for them."""
    allocator = birth.stream.allocator
    if allocator.pool.used + nbytes > allocator.memory.capacity or allocator.fraction < 1.0:
        allocator.check_room(nbytes)
    allocation = storage.allocation = Allocation(storage, release)  # type: ignore[attr-defined]
    allocation.array = array
    allocation.host = host
    allocation.geometry = geometry
    allocation.nbytes = nbytes
    allocation.birth = birth
    allocation.stream = birth.stream
    allocation.regions = {}
    allocation.history = allocation.on_free = None
    allocator.live[allocation] = None
    if nbytes:
        allocator.pool.used += nbytes
        allocator.allocated += nbytes
        allocator.count += 1
        if nbytes > SMALL:
            allocator.large.add(nbytes)
            allocator.update_peaks()
        elif allocator.allocated > allocator.next_peak or allocator.count > allocator.next_peak_count:
            allocator.update_peaks()


def transfer(allocation: Allocation, storage: torch.UntypedStorage) -> None:
    """Tie the bytes of a new allocation to the life of another storage."""
    del allocation.stream.allocator.live[allocation]
    admit(storage, allocation.array, allocation.host, allocation.geometry, 0, allocation.birth)
    storage.allocation.nbytes = allocation.nbytes  # type: ignore[attr-defined]


def release(allocation: Allocation) -> None:
    """Give an allocation's bytes back. It is the finalizer of the storage."""
    allocator = allocation.stream.allocator
    try:
        del allocator.live[allocation]
    except KeyError:  # a resize has released it already
        return
    if nbytes := allocation.nbytes:
        allocator.pool.used -= nbytes
        allocator.allocated -= nbytes
        allocator.count -= 1
        allocator.freed_bytes += nbytes
        allocator.freed_count += 1
        if nbytes > SMALL:
            allocator.large.remove(nbytes)
            allocator.update_peaks()
    if allocation.on_free:
        allocation.on_free(allocation)
    if channels.free.before or channels.free.after:
        channels.free.end(
            channels.free.begin("free", allocation.stream, detail=Request(nbytes, allocation.host.dtype))
        )
    # Regions refer back to their allocation, and the bytes must not wait for the garbage collector.
    allocation.regions.clear()
    del allocation.array, allocation.host
    if nbytes >= LARGE and trimmer:
        trimmer.note_freed(nbytes)
