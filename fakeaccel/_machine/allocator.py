"""Accounting for device memory: how much each process holds, and whether there is room for more."""

from __future__ import annotations

import collections
import contextlib
import itertools
import weakref
from collections.abc import Iterable

import torch

from fakeaccel._bridge.sites import Site, describe, user_site
from fakeaccel._findings.reporting import fatal
from fakeaccel._identity import identity
from fakeaccel._machine.addresses import AddressBook
from fakeaccel._machine.parts import Process
from fakeaccel._machine.tensors import relabeller

SMALL = 2**20  # the largest block of CUDA's small pool: kSmallSize in c10/core/AllocatorConfig.h


class Block(weakref.ref[torch.UntypedStorage]):
    """The bytes that one storage is charged for. It refers to that storage weakly."""

    __slots__ = ("indexed", "nbytes")

    nbytes: int
    indexed: bool  # unset until it is in the address book

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    @property
    def site(self) -> Site:
        """Where the user asked for it."""
        raise NotImplementedError


class Tally:
    """The figures of an allocator's large blocks, as CUDA counts them apart."""

    def __init__(self) -> None:
        self.nbytes = self.count = self.peak = self.peak_count = 0
        self.total_bytes = self.total_count = self.freed_bytes = self.freed_count = 0

    def add(self, nbytes: int) -> None:
        self.nbytes, self.total_bytes = self.nbytes + nbytes, self.total_bytes + nbytes
        self.count, self.total_count = self.count + 1, self.total_count + 1
        self.peak, self.peak_count = max(self.peak, self.nbytes), max(self.peak_count, self.count)

    def remove(self, nbytes: int) -> None:
        self.nbytes, self.freed_bytes = self.nbytes - nbytes, self.freed_bytes + nbytes
        self.count, self.freed_count = self.count - 1, self.freed_count + 1


class Pool:
    """The memory of one device, which all the ranks of its node draw on."""

    __slots__ = ("allocators", "used")

    def __init__(self) -> None:
        self.used = 0
        self.allocators: weakref.WeakSet[Allocator] = weakref.WeakSet()


class Memory:
    """The memory of every device."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # of each device
        self.pools: dict[tuple[int, int], Pool] = collections.defaultdict(Pool)  # by node and number

    def allocators(self) -> list[Allocator]:
        return [each for pool in list(self.pools.values()) for each in list(pool.allocators)]


class Allocator:
    """One process's share of one device's memory. It caches nothing, so its figures are exact."""

    def __init__(self, memory: Memory, process: Process, device: torch.device, number: int) -> None:
        self.memory = memory
        self.process = process
        self.device = device
        self.index: int = device.index
        self.relabel = None if device == identity.blank_device else relabeller()  # for each new tensor
        self.number = number  # the device's on its node, of which the process may see only some
        self.pool = memory.pools[process.node, number]
        self.fraction = 1.0
        self.live: dict[Block, None] = {}  # oldest first
        self.allocated = self.peak = self.count = self.peak_count = 0
        self.earlier_peak = 0  # before the last reset
        self.large = Tally()
        self.small_peak = self.small_peak_count = 0  # the other figures of small blocks follow from those
        self.update_peaks()
        self.reset_totals()
        self.pool.allocators.add(self)

    def update_peaks(self) -> None:
        large = self.large
        self.peak, self.peak_count = max(self.peak, self.allocated), max(self.peak_count, self.count)
        self.small_peak = max(self.small_peak, self.allocated - large.nbytes)
        self.small_peak_count = max(self.small_peak_count, self.count - large.count)
        # Up to these, a small block sets no record, and need not call this.
        self.next_peak = min(self.peak, self.small_peak + large.nbytes)
        self.next_peak_count = min(self.peak_count, self.small_peak_count + large.count)

    def reset_peak(self) -> None:
        self.earlier_peak = max(self.earlier_peak, self.peak)
        self.peak = self.peak_count = self.small_peak = self.small_peak_count = 0
        self.large.peak, self.large.peak_count = self.large.nbytes, self.large.count
        self.update_peaks()

    def reset_totals(self) -> None:
        large = self.large
        large.total_bytes = large.total_count = large.freed_bytes = large.freed_count = 0
        self.freed_bytes = self.freed_count = self.refusals = 0
        self._bytes_at_reset, self._count_at_reset = self.allocated, self.count

    @property
    def total_bytes(self) -> int:
        return self.allocated + self.freed_bytes - self._bytes_at_reset

    @property
    def total_count(self) -> int:
        return self.count + self.freed_count - self._count_at_reset

    def room(self) -> int:
        """How many more bytes this process can have."""
        capacity = self.memory.capacity
        return min(capacity - self.pool.used, int(capacity * self.fraction) - self.allocated)

    def index_new_blocks(self, book: AddressBook) -> None:
        """Enter in `book` the blocks that have come since the last call."""
        new = None
        while new is None:
            with contextlib.suppress(RuntimeError):  # a finalizer or another thread has changed `live`
                new = list(itertools.takewhile(_is_new, reversed(self.live)))
        for block in reversed(new):
            if (storage := block()) is not None:
                book.add(storage)
            block.indexed = True

    def check_room(self, nbytes: int) -> None:
        if nbytes and nbytes > self.room():
            raise self.out_of_memory(f"Tried to allocate {format_bytes(nbytes)}")

    def out_of_memory(self, attempt: str) -> torch.OutOfMemoryError:
        return fatal(self.refusal(attempt), "out_of_memory", device=self.device)

    def refusal(self, attempt: str) -> torch.OutOfMemoryError:
        """The error alone, which is no finding if it was injected."""
        self.refusals += 1
        capacity = self.memory.capacity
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


def _is_new(block: Block) -> bool:
    return not hasattr(block, "indexed")


def is_host_out_of_memory(error: RuntimeError) -> bool:
    return "DefaultCPUAllocator" in str(error)


def largest(blocks: Iterable[Block], limit: int = 5) -> str:
    """A table of the user's lines that hold the most memory among `blocks`."""
    sizes = collections.defaultdict(list)
    for block in blocks:
        if block.nbytes:
            sizes[block.site].append(block.nbytes)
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
