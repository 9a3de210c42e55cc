"""Allocating memory, on the device and pinned on the host."""

from __future__ import annotations

import copy
import gc
import itertools
import random

import torch
from torch.utils.data import DataLoader, TensorDataset

from harness._inputs.operands import random_values
from harness._testing.suite import Suite, cases, expect, refused

_MEGABYTE = 1 << 20


class Memory(Suite):
    """The allocator, storages, statistics and pinned memory."""

    def test_live_tensors_never_overlap(self) -> None:
        """Through many allocations and frees, live tensors keep their values and their own addresses."""
        self.require("storages")
        sizes = (1, 3, 15, 16, 17, 31, 33, 127, 129, 500, 1023, 1025, 70_001)
        live: list[tuple[torch.Tensor, float]] = []
        for value in range(200):
            live.append((torch.full((random.choice(sizes),), float(value), device=self.device), value))
            if random.random() < 0.4:
                del live[random.randrange(len(live))]
        for tensor, value in live:  # type: ignore[assignment]
            self.assert_equal(tensor, torch.full(tensor.shape, float(value)))
        spans = sorted((tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor, _ in live)
        expect(all(a[1] <= b[0] for a, b in itertools.pairwise(spans)), "two live tensors overlap")

    def test_reused_memory_is_cleared_when_asked(self) -> None:
        """`zeros` clears memory that earlier tensors have used."""
        for size in (1, 33, 1025, 70_001):
            fillers = [torch.full((size,), 7.0, device=self.device) for _ in range(4)]
            del fillers
            self.assert_equal(torch.zeros(size, device=self.device), torch.zeros(size))

    def test_storage_round_trip(self) -> None:
        """A storage keeps its bytes when it is cloned, deep-copied, or copied through CPU."""
        self.require("storages")
        values = random_values((1025,), torch.float32)
        storage = values.to(self.device).untyped_storage()
        expect(storage.nbytes() >= values.nbytes, "the storage is smaller than its tensor")
        made = torch.UntypedStorage(storage.nbytes(), device=self.device).copy_(storage.cpu())
        for twin in (storage.clone(), copy.deepcopy(storage), made):
            self.assert_equal(torch.empty(0, device=self.device).set_(twin, 0, (1025,), (1,)), values)

    def test_lazy_clone(self) -> None:
        """The first write to a lazy clone makes the allocator copy it, and leaves the source unchanged."""
        self.require("storages")
        values = random_values((1025,), torch.float32)
        source = values.to(self.device, copy=True)
        twin = torch._lazy_clone(source)
        twin[0] = 100
        self.assert_equal([source, twin[1:]], [values, values[1:]])

    def test_storage_grows_and_shrinks_around_its_values(self) -> None:
        """Resizing a storage keeps the bytes that still fit."""
        self.require("storages")
        values = random_values((257,), torch.float32)
        tensor = values.to(self.device, copy=True)
        for nbytes in (values.nbytes * 50, values.nbytes):
            tensor.untyped_storage().resize_(nbytes)
            self.assert_equal((tensor.untyped_storage().nbytes(), tensor), (nbytes, values))

    def test_storage_is_freed_and_filled_again(self) -> None:
        """A storage resized to 0 and back still serves its views, as FSDP needs for every parameter."""
        self.require("storages")
        tensor = torch.ones(33, device=self.device)
        view, storage = tensor[1:], tensor.untyped_storage()
        storage.resize_(0)
        self.assert_equal((storage.nbytes(), storage.device), (0, self.device))
        storage.resize_(tensor.nbytes)
        tensor.fill_(2)
        self.assert_equal((view, storage.device), (torch.full((32,), 2.0), self.device))

    def test_impossible_allocation_is_refused(self) -> None:
        """An allocation of an exabyte raises, and the device works afterwards."""
        with refused("a tensor of an exabyte", RuntimeError, MemoryError):
            torch.empty(1 << 58, device=self.device)
        self.assert_equal(torch.ones(2, device=self.device), [1, 1])

    def _allocated(self) -> int:
        self.harness.synchronize()
        return int(self.module.memory_allocated())

    def test_allocated_follows_tensors(self) -> None:
        """`memory_allocated` counts a storage until its last view is freed."""
        self.require("memory_stats")
        gc.collect()
        start = self._allocated()
        tensor = torch.empty(_MEGABYTE, device=self.device)
        view = tensor[5:]
        del tensor
        held = self._allocated() - start
        expect(4 * _MEGABYTE <= held < 8 * _MEGABYTE, f"a tensor of 4 MiB with a view counts as {held} bytes")
        del view
        self.assert_equal(self._allocated(), start)

    def test_peak(self) -> None:
        """`max_memory_allocated` gives the peak since the last reset."""
        self.require("memory_stats")
        gc.collect()
        start = self._allocated()
        for size in (4 * _MEGABYTE, _MEGABYTE):
            self.module.reset_peak_memory_stats()
            torch.empty(size, device=self.device)
            peak = self.module.max_memory_allocated() - start
            expect(4 * size <= peak < 8 * size, f"the peak after one tensor of {4 * size} bytes is {peak}")

    def test_empty_cache_spares_live_tensors(self) -> None:
        """`empty_cache` frees nothing that is in use."""
        self.require("memory_stats")
        tensor = torch.ones(_MEGABYTE, device=self.device)
        self.module.empty_cache()
        expect(self.module.memory_reserved() >= self._allocated(), "less is reserved than is allocated")
        self.assert_equal(tensor, torch.ones(_MEGABYTE))

    def test_steps_do_not_leak(self) -> None:
        """Allocated memory stops growing after the first training steps."""
        self.require("memory_stats", "autograd")
        model, levels = torch.nn.Linear(33, 33).to(self.device), []
        gc.collect()
        for _ in range(6):
            model(torch.ones(8, 33, device=self.device)).relu().sum().backward()
            levels.append(self._allocated())
        expect(levels[-1] <= levels[2], f"allocated memory grows with each step: {levels}")

    @cases(way=["pin_memory", "factory"])
    def test_pinned(self, way: str) -> None:
        """A pinned tensor and its views are on CPU and report that they are pinned. A clone does not."""
        self.require("pinned_memory")
        values = random_values((33, 5), torch.float32).t()
        pinned = (
            values.pin_memory() if way == "pin_memory" else torch.empty(5, 33, pin_memory=True).copy_(values)
        )
        self._compare_on_host(pinned, values, "the pinned tensor")
        answers = [each.is_pinned() for each in (pinned, pinned[2:], values, pinned.clone())]
        self.assert_equal((pinned.device.type, answers), ("cpu", [True, True, False, False]))
        expect(pinned.pin_memory() is pinned, "a pinned tensor was pinned again")

    def test_freed_pinned_memory_is_forgotten(self) -> None:
        """Plain memory is not reported as pinned after pinned memory was freed."""
        self.require("pinned_memory")
        for size in (33, 1025, 70_001):
            pinned = [torch.ones(size).pin_memory() for _ in range(16)]
            del pinned
            expect(
                not any(each.is_pinned() for each in [torch.ones(size) for _ in range(32)]),
                "plain memory is pinned",
            )

    def test_device_tensor_cannot_be_pinned(self) -> None:
        """A device tensor is not pinned, and pinning it raises."""
        self.require("pinned_memory")
        tensor = torch.ones(2, device=self.device)
        self.assert_equal(tensor.is_pinned(), False)
        with refused("pinning a device tensor"):
            tensor.pin_memory()

    def test_pinned_round_trip(self) -> None:
        """Non-blocking copies from and to views of pinned memory carry the right values."""
        self.require("pinned_memory")
        values = random_values((70_001,), torch.float32)
        source, target = values.pin_memory(), torch.zeros_like(values).pin_memory()
        target[1:].copy_(source[1:].to(self.device, non_blocking=True) * 2, non_blocking=True)
        self.harness.synchronize()
        self._compare_on_host(target, torch.cat([torch.zeros(1), values[1:] * 2]), "the pinned tensor")

    def test_pinned_source_outlives_its_tensor(self) -> None:
        """Freed pinned memory is not reused while a copy may still read it."""
        self.require("pinned_memory")
        moved = [
            torch.full((70_001,), index).pin_memory().to(self.device, non_blocking=True) for index in range(8)
        ]
        self.assert_equal(moved, [torch.full((70_001,), index) for index in range(8)])

    def test_data_loader_pins(self) -> None:
        """A `DataLoader` with `pin_memory=True` yields pinned batches."""
        self.require("pinned_memory")
        values = torch.arange(12.0)
        batches = [batch for (batch,) in DataLoader(TensorDataset(values), batch_size=5, pin_memory=True)]
        expect(all(batch.is_pinned() for batch in batches), "the batches are not pinned")
        self.assert_equal(torch.cat([batch.to(self.device, non_blocking=True) for batch in batches]), values)
