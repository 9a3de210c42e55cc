"""More than one device."""

from __future__ import annotations

import io
from typing import Any

import torch

from harness._inputs.operands import awkward, random_values
from harness._testing.suite import Suite, cases, expect, refused


class MultiDevice(Suite):
    """Indices, the current device, and copies between devices."""

    @property
    def _last(self) -> torch.device:
        return torch.device(self.device.type, self.module.device_count() - 1)

    def test_every_index_computes(self) -> None:
        """Each device computes, and doing so does not change the current device."""
        for index in range(self.module.device_count()):
            device = torch.device(self.device.type, index)
            result = (torch.full((2, 2), float(index), device=device) @ torch.ones(2, device=device)).sum()
            self.assert_equal((result.device, result), (device, 4 * index))
        self.assert_equal(self.module.current_device(), 0)

    def test_current_device_places_new_tensors(self) -> None:
        """A device without an index means the current one."""
        with torch.accelerator.device_index(self._last.index):
            made = [torch.ones(1, device=self.device.type), torch.ones(1).to(self.device.type)]
            inside = self.module.current_device()
        self.assert_equal([tensor.device for tensor in made], [self._last] * 2)
        self.assert_equal((inside, self.module.current_device()), (self._last.index, 0))

    def test_set_device(self) -> None:
        """`set_device` changes the current device, and does not affect tensors on another."""
        try:
            self.module.set_device(self._last.index)
            self.assert_equal(torch.accelerator.current_device_index(), self._last.index)
            self.assert_equal((torch.ones(1, device=self.device) + 1).device, self.device)
        finally:
            self.module.set_device(0)

    def test_results_stay_on_their_device(self) -> None:
        """An op's results are on its input's device, not on the current one."""
        x = torch.ones(2, 2, device=self._last)
        results = [x + 1, x.t(), x.clone(), x.new_zeros(1), torch.rand_like(x), x.long(), *x.max(0), x[x > 0]]
        self.assert_equal([result.device for result in results], [self._last] * len(results))

    @cases(form=["contiguous", "offset", "transposed", "sliced"], non_blocking=[False, True])
    def test_copy_between(self, form: str, non_blocking: bool) -> None:
        """Copies between two devices carry the values of each layout, blocking or not."""
        values = random_values((5, 33), torch.float32)
        source = awkward(values, form).place(self.device).tensor
        moved = source.to(self._last, non_blocking=non_blocking)
        source.zero_()
        self.assert_equal((moved.device, moved), (self._last, values))
        self.assert_equal(source.copy_(moved * 2, non_blocking=non_blocking), values * 2)

    def test_mixing_is_refused(self) -> None:
        """An op on tensors of two devices raises."""
        self.require("device_checks")
        here, there = torch.ones(2, 2, device=self.device), torch.ones(2, 2, device=self._last)
        for call in (torch.add, torch.mm, lambda a, b: torch.cat([a, b])):
            with refused("an op on tensors of two devices"):
                call(here, there)

    def test_backward_crosses_devices(self) -> None:
        """A gradient flows back through a copy between devices."""
        self.require("autograd")
        leaf = torch.tensor([1.0, 2.0], device=self.device, requires_grad=True)
        (leaf * 3).to(self._last).square().sum().backward()
        self.assert_equal((leaf.grad, getattr(leaf.grad, "device", None)), ([18, 36], self.device))

    def test_generators_are_separate(self) -> None:
        """A seed reaches every device, and a draw on one does not advance another's generator."""
        runs = []
        for draws_elsewhere in (0, 2):
            self._seed(1)
            for _ in range(draws_elsewhere):
                torch.rand(33, device=self.device)
            runs.append(torch.rand(33, device=self._last).tolist())
        expect(runs[0] == runs[1], "a draw on one device moved another's generator, or the seed missed it")

    def test_load_restores_or_maps_the_index(self) -> None:
        """`torch.load` restores a tensor's device index, unless `map_location` changes it."""
        file = io.BytesIO()
        torch.save(torch.ones(2, device=self._last), file)
        locations: list[Any] = [None, {str(self._last): str(self.device)}]
        loaded = [torch.load(io.BytesIO(file.getvalue()), map_location=location) for location in locations]
        self.assert_equal(
            [(each, each.device) for each in loaded], [([1, 1], self._last), ([1, 1], self.device)]
        )

    def test_each_device_has_its_streams(self) -> None:
        """Entering a stream of one device leaves another's current stream unchanged."""
        self.require("streams")
        here, side = torch.accelerator.current_stream(0), torch.Stream(self._last)
        with side:
            self.assert_equal(torch.accelerator.current_stream(self._last.index), side)
            self.assert_equal(torch.accelerator.current_stream(0), here)
        self.assert_equal((side.device, self.module.current_device()), (self._last, 0))

    def test_memory_is_counted_apart(self) -> None:
        """An allocation counts in the statistics of its own device only."""
        self.require("memory_stats")
        before = [self.module.memory_allocated(each) for each in (self.device, self._last)]
        tensor = torch.empty(1 << 20, device=self._last)
        after = [self.module.memory_allocated(each) for each in (self.device, self._last)]
        expect(
            after[0] <= before[0] and after[1] > before[1] + tensor.nbytes // 2, f"{before} became {after}"
        )
