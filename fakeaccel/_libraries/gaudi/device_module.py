"""Where Gaudi's `torch.hpu` differs from CUDA's module, after `hpu/` in gaudi-pytorch-bridge 1.19."""

from __future__ import annotations

import collections
import dataclasses
import warnings
from collections.abc import Sequence

from fakeaccel._machine.activity import Activity, Request
from fakeaccel._machine.memory import Region
from fakeaccel._machine.state import index_of, local, machine
from fakeaccel._module import devices, memory
from fakeaccel._module.devices import Device


@dataclasses.dataclass
class _Tally:
    """What Gaudi counts on one device, and CUDA does not."""

    allocations: int = 0  # no reset touches it
    largest: int = 0


class _Tallies(collections.defaultdict[int, _Tally]):
    def __init__(self) -> None:
        super().__init__(_Tally)


def count_allocation(activity: Activity[Request], reads: Sequence[Region], writes: Sequence[Region]) -> None:
    if nbytes := activity.detail.nbytes:
        tally = activity.stream.allocator.process.parts[_Tallies][activity.stream.index]
        tally.allocations += 1
        tally.largest = max(tally.largest, nbytes)


def set_device(device: Device) -> None:
    """Make `device` current in this thread. One without an index means the current one."""
    devices.set_device(devices._get_device_index(device, optional=True))


def memory_stats(device: Device = None) -> dict[str, int]:
    """A device's figures under Gaudi's names, such as "Limit" and "InUse", and under CUDA's."""
    stats, tally = memory.memory_stats(device), local.context.parts[_Tallies][index_of(device)]
    made, freed, live = (stats[f"allocation.all.{key}"] for key in ("allocated", "freed", "current"))
    ever = max(tally.allocations, live)  # some may be older than the stand-in
    return stats | {
        "Limit": memory_reserved(device),
        "InUse": stats["allocated_bytes.all.current"],
        "MaxInUse": stats["allocated_bytes.all.peak"],
        "NumAllocs": made,
        "NumFrees": freed,
        "ActiveAllocs": made - freed,
        "MaxAllocSize": tally.largest,
        "TotalSystemAllocs": ever,
        "TotalSystemFrees": ever - live,
        "TotalActiveAllocs": live,
    }


def reset_accumulated_memory_stats(device: Device = None) -> None:
    """Start the counts, the peak and the largest size afresh."""
    memory.reset_accumulated_memory_stats(device)
    memory.reset_peak_memory_stats(device)
    local.context.parts[_Tallies][index_of(device)].largest = 0


def memory_reserved(device: Device = None) -> int:
    """The device's capacity, all of which a Gaudi process takes at its start."""
    index_of(device)
    return machine.memory.capacity


def max_memory_reserved(device: Device = None) -> int:
    """The same as `memory_reserved`, which never changes."""
    return memory_reserved(device)


def memory_cached(device: Device = None) -> int:
    """The deprecated name of `memory_reserved`."""
    warnings.warn("memory_cached has been renamed to memory_reserved", FutureWarning, stacklevel=2)
    return memory_reserved(device)


def max_memory_cached(device: Device = None) -> int:
    """The deprecated name of `max_memory_reserved`."""
    warnings.warn("max_memory_cached has been renamed to max_memory_reserved", FutureWarning, stacklevel=2)
    return memory_reserved(device)


MEMORY_FUNCTIONS = (
    *(memory_stats, reset_accumulated_memory_stats),
    *(memory_reserved, max_memory_reserved, memory_cached, max_memory_cached),
)
