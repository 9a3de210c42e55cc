"""Moving and converting values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch

from harness._inputs.layouts import LAYOUTS, WRITABLE, contiguous
from harness._inputs.operands import CPU, Operand, awkward, random_values
from harness._testing.suite import Suite, cases, expect
from harness.suites._dtypes import ALL

_DIRECTIONS = ("to_device", "to_host", "on_device")
_SIZES = (0, 1, 2, 3, 7, 8, 9, 15, 17, 31, 32, 33, 63, 64, 65, 255, 257, 1023, 1025, 4097, 65_537, 2**20 + 3)


def _extremes(dtype: torch.dtype) -> torch.Tensor:
    if dtype is torch.bool:
        return torch.tensor([True, False])
    if dtype.is_floating_point or dtype.is_complex:
        info = torch.finfo(dtype)
        numbers = [info.min, info.max, info.tiny, 1 + info.eps, math.inf, -math.inf, math.nan, 0.1]
        return torch.tensor([complex(-x, x) for x in numbers] if dtype.is_complex else numbers, dtype=dtype)
    limits = torch.iinfo(dtype)
    return torch.tensor([limits.min, limits.max, limits.max - 1, limits.max // 128 + 2], dtype=dtype)


class Copies(Suite):
    """`to`, `copy_` and `item`, in each direction, between any layouts and dtypes."""

    _replayable = True

    def _copy(self, direction: str, source: Operand, target: Operand, **options: bool) -> None:
        """Make one copy as CPU does, and compare all the memory on both sides of it."""
        expected = [source.place(CPU), target.place(CPU)]
        expected[1].tensor.copy_(expected[0].tensor)
        actual = [
            source.place(CPU if direction == "to_device" else self.device),
            target.place(CPU if direction == "to_host" else self.device),
        ]
        actual[1].tensor.copy_(actual[0].tensor, **options)
        self.harness.synchronize()
        for side, got, wanted in zip(("source", "target"), actual, expected, strict=True):
            assert got.memory is not None
            what = f"after copying {source.summary} to {target.summary}, the {side}'s memory"
            self._compare_on_host(got.memory.cpu(), wanted.memory, what)

    @cases(dtype=ALL)
    def test_round_trip(self, dtype: torch.dtype) -> None:
        """Extreme and random values of many sizes survive a copy to the device, a clone and a copy back."""
        sizes: Sequence[int] = _SIZES if dtype in (torch.float32, torch.uint8) else _SIZES[:-2]
        if self._trial.basic:
            sizes = (1, 33, 1025)
        for values in (
            _extremes(dtype),
            random_values((), dtype),
            *(random_values((n,), dtype) for n in sizes),
        ):
            moved = values.to(self.device)
            self.assert_equal([moved, moved.clone()], [values, values])

    @cases(
        direction=_DIRECTIONS, dtype=[torch.float32, torch.int64, torch.float16, torch.uint8, torch.complex64]
    )
    def test_between_layouts(self, direction: str, dtype: torch.dtype) -> None:
        """`copy_` is right for each pair of layouts, and writes nothing outside its target."""
        self.require("strided_views")
        for shape in [(2, 3, 1, 4), *([(4, 4), (33,)] if dtype is torch.float32 else [])]:
            values, stale = random_values(shape, dtype), random_values(shape, dtype)
            sources = [awkward(values, form) for form in LAYOUTS if LAYOUTS[form](shape)]
            targets = [awkward(stale, form) for form in ("contiguous", *WRITABLE) if LAYOUTS[form](shape)]
            for source, target in itertools.product(sources, targets):
                self._copy(direction, source, target)

    @cases(direction=_DIRECTIONS)
    def test_broadcast(self, direction: str) -> None:
        """`copy_` broadcasts its source to the target's shape."""
        self.require("strided_views")
        for shape, form in itertools.product([(), (1,), (4,), (3, 1), (1, 3, 4)], ["contiguous", "sliced"]):
            source = awkward(random_values(shape, torch.float32), form)
            self._copy(direction, source, awkward(torch.zeros(2, 3, 4), form))

    @cases(direction=_DIRECTIONS, dtype=[torch.complex64, torch.float32])
    def test_lazy_bits(self, direction: str, dtype: torch.dtype) -> None:
        """`copy_` honours the conjugate and negative bits of its source and its target."""
        self.require("strided_views", "negative_views")
        values, stale = random_values((3, 4), dtype), random_values((3, 4), dtype)
        if dtype.is_complex:
            self.require("conjugate_views")
        bits = list(itertools.product([False, dtype.is_complex], [False, True]))
        plain = contiguous(values.shape)
        for read, written in itertools.product(bits, bits):
            source = Operand(values, plain._replace(conj=read[0], neg=read[1]))
            self._copy(direction, source, Operand(stale, plain._replace(conj=written[0], neg=written[1])))

    @cases(source=ALL, dtype=ALL)
    def test_cast(self, source: torch.dtype, dtype: torch.dtype) -> None:
        """`copy_` and `to` convert between two dtypes as CPU does."""
        self.require(source)
        values = random_values((3, 11), source)
        if source.is_floating_point or source.is_complex:
            values[0, :6] = torch.tensor([0, 0.25, 0.5, 1.5, 2.5, 2.99])
            if not dtype.is_signed and dtype is not torch.bool:  # a negative float would be undefined
                values = values.abs().to(source)
        elif source is not torch.bool:
            values[0, :2] = torch.tensor([0, 256]).to(source)
            if dtype.itemsize >= 4:  # wider than float32 can hold, or than int32
                values[1, :2] = _extremes(source)[2:]
        forms = [] if self._support.why_not("strided_views") else ["contiguous", "sliced"]
        for direction, form in itertools.product(_DIRECTIONS, forms):
            self._copy(direction, awkward(values, form), awkward(random_values((3, 11), dtype), "offset"))
        self.assert_equal(values.to(self.device).to(dtype), values.to(dtype))
        self.assert_equal(values.to(self.device, dtype), values.to(dtype))

    @cases(dtype=[torch.float16, torch.bfloat16])
    def test_narrowing_rounds_to_nearest_even(self, dtype: torch.dtype) -> None:
        """A cast from float32 to 16 bits rounds ties to even, and overflows to infinity."""
        eps = torch.finfo(dtype).eps
        values = torch.tensor(
            [1 + eps * part for part in (0.25, 0.5, 0.75, 1.5)] + [3.4e38, math.nan, -math.inf]
        )
        self.assert_equal(values.to(self.device).to(dtype), values.to(dtype))

    @cases(form=LAYOUTS)
    def test_to_keeps_values_and_dense_strides(self, form: str) -> None:
        """`to` and `clone` keep the values, and choose the strides that CPU does."""
        self.require("strided_views")
        operand = awkward(random_values((2, 3, 1, 4), torch.float32), form)
        host, there = operand.place(CPU).tensor, operand.place(self.device).tensor
        for moved in (host.to(self.device, copy=True), there.to(CPU, copy=True), there.clone()):
            self._compare_on_host(moved.cpu(), host, "the copy")
            self.assert_equal(moved.squeeze().stride(), host.clone().squeeze().stride())
        self.assert_equal(there.contiguous(), host)

    def test_copy_is_independent(self) -> None:
        """A write to a tensor does not change its copies, on either side."""
        host = torch.zeros(33)
        moved = host.to(self.device, copy=True)
        back, twin = moved.to(CPU, copy=True), moved.clone()
        host.fill_(1)
        self.assert_equal(moved, torch.zeros(33))
        moved.fill_(2)
        self.assert_equal(twin, torch.zeros(33))
        self.assert_equal([host.tolist(), back.tolist()], [[1.0] * 33, [0.0] * 33])

    def test_to_the_same_place_makes_no_copy(self) -> None:
        """`to` returns the tensor itself where device and dtype already match."""
        tensor = torch.ones(2, device=self.device)
        expect(
            tensor.to(self.device) is tensor and tensor.to(torch.float32) is tensor,
            "to() made a needless copy",
        )

    def test_within_one_storage(self) -> None:
        """`copy_` works between rows and columns of one tensor, and from a tensor to itself."""

        def program(device: torch.device) -> object:
            tensor = torch.arange(24.0).view(4, 6).to(device)
            tensor[0].copy_(tensor[3])
            tensor[:, 1].copy_(tensor[:, 4])
            return tensor.copy_(tensor)

        self._like_cpu(program, slack=0)

    @cases(dtype=ALL)
    def test_item(self, dtype: torch.dtype) -> None:
        """`item` and `tolist` give exact Python numbers, also from strided and conjugate views."""
        values = torch.cat([_extremes(dtype), random_values((3,), dtype)])
        moved = values.to(self.device)
        for got, wanted in [(moved, values), *([(moved.conj(), values.conj())] if dtype.is_complex else [])]:
            self.assert_equal([repr(each.item()) for each in got], [repr(each.item()) for each in wanted])
            self.assert_equal(repr(got[1::2].tolist()), repr(wanted[1::2].tolist()))

    @cases(direction=_DIRECTIONS)
    def test_non_blocking(self, direction: str) -> None:
        """A non-blocking copy between layouts is complete after a synchronization."""
        self.require("strided_views")
        values, stale = random_values((5, 33), torch.float32), torch.zeros(5, 33)
        for source, target in itertools.product(["contiguous", "offset", "transposed"], repeat=2):
            self._copy(direction, awkward(values, source), awkward(stale, target), non_blocking=True)

    @cases(size=[1, 33, 70_000])
    def test_non_blocking_outlives_its_source(self, size: int) -> None:
        """A non-blocking copy is right even if its source is freed at once."""
        moved = [torch.full((size,), index).to(self.device, non_blocking=True) for index in range(8)]
        fillers = [torch.full((size,), -1) for _ in range(8)]  # takes over the freed sources
        self.assert_equal(torch.stack(moved), torch.arange(8)[:, None].expand(8, size))
        del fillers

    def test_non_blocking_reads_pageable_memory_at_once(self) -> None:
        """A pageable source may be overwritten once the call returns. Only pinned memory is read later."""
        host, moved = torch.zeros(33), []
        for index in range(4):
            moved.append(host.fill_(index).to(self.device, non_blocking=True, copy=True))
        self.assert_equal(moved, [torch.full((33,), float(index)) for index in range(4)])

    def test_non_blocking_to_host_keeps_its_place_in_line(self) -> None:
        """A non-blocking copy to the host sees earlier kernels, and no later one."""
        tensor, copies = torch.zeros(33, device=self.device), []
        for _ in range(3):
            copies.append(tensor.add_(1).to(CPU, non_blocking=True, copy=True))
            copies.append((tensor * 10).to(CPU, non_blocking=True))
        self.harness.synchronize()
        self.assert_equal([copy.tolist() for copy in copies], [[x] * 33 for x in (1, 10, 2, 20, 3, 30)])

    def test_gradient_crosses_back(self) -> None:
        """A gradient flows through copies to the device and back, to a leaf on CPU."""
        self.require("autograd")
        host = torch.tensor([1.0, 2.0], requires_grad=True)
        (host.to(self.device) * torch.tensor([3.0, 5.0], device=self.device)).cpu().sum().backward()
        self._compare_on_host(host.grad, torch.tensor([3.0, 5.0]), "the gradient")
