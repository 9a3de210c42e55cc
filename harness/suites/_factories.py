"""Making tensors."""

from __future__ import annotations

from typing import Any

import torch

from harness._inputs.operands import random_values
from harness._testing.suite import Suite, cases, expect
from harness.suites._dtypes import ALL

_SHAPES = ((), (0,), (2, 0, 3), (1,), (31,), (33,), (3, 1, 5), (1025,))


class Factories(Suite):
    """New tensors have the values, the dtype and the layout that were asked for."""

    @cases(dtype=ALL)
    def test_constants(self, dtype: torch.dtype) -> None:
        """`zeros`, `ones` and `full` are right for empty, 0-dim and odd shapes."""

        def program(device: torch.device) -> object:
            options: Any = {"dtype": dtype, "device": device}
            return [
                (torch.zeros(shape, **options), torch.ones(shape, **options), torch.full(shape, 3, **options))
                for shape in _SHAPES
            ]

        self._like_cpu(program, slack=0)

    @cases(dtype=ALL)
    def test_from_python(self, dtype: torch.dtype) -> None:
        """`tensor` and `as_tensor` put the given values on the device."""
        values = random_values((2, 3), dtype)
        self.assert_equal(torch.tensor(values.tolist(), dtype=dtype, device=self.device), values)
        self.assert_equal(torch.as_tensor(values, device=self.device), values)

    @cases(dtype=[torch.int64, torch.float64, torch.complex128, torch.float32])
    def test_fill_value_is_exact(self, dtype: torch.dtype) -> None:
        """`full` and `fill_` do not pass their value through a narrower type."""
        numbers: list[complex] = [2**24 + 1, -(2**32 + 1), 2**53 + 1, 2**63 - 1]
        if dtype is not torch.int64:
            numbers = [0.1, 1 + 2**-40, float("inf"), float("nan"), *([0.1 - 2j] if dtype.is_complex else [])]

        def program(device: torch.device) -> object:
            made = [torch.full((3,), number, dtype=dtype, device=device) for number in numbers]
            return made + [torch.empty(3, dtype=dtype, device=device).fill_(number) for number in numbers]

        self._like_cpu(program, slack=0)

    @cases(kind=["number", "cpu_tensor", "device_tensor"], dtype=[torch.int64, torch.float64, torch.float32])
    def test_scalar_argument_is_exact(self, kind: str, dtype: torch.dtype) -> None:
        """A scalar argument keeps its precision, as a number or as a 0-dim tensor."""
        number = 2**53 + 1 if dtype is torch.int64 else 0.1

        def program(device: torch.device) -> object:
            numbers = torch.tensor(
                [0, number], dtype=dtype, device=device if kind == "device_tensor" else "cpu"
            )
            scalar: Any = number if kind == "number" else numbers[1]
            x, mask = (
                torch.zeros(3, dtype=dtype, device=device),
                torch.tensor([True, False, True], device=device),
            )
            results = [x.clone().fill_(scalar), x.masked_fill(mask, scalar), torch.where(mask, x, scalar)]
            x[1] = scalar
            if kind != "cpu_tensor":
                results += [x.clamp(min=scalar), x.index_fill(0, torch.tensor([2], device=device), scalar)]
            return x, results

        self._like_cpu(program, slack=0)

    def test_fill_keeps_the_sign_of_zero(self) -> None:
        """`fill_(-0.0)` sets the sign bit."""
        filled = torch.empty(33, device=self.device).fill_(-0.0)
        expect(filled.cpu().signbit().all(), "fill_(-0.0) wrote +0.0")

    def test_ranges(self) -> None:
        """`arange`, `linspace` and `eye` give CPU's values."""

        def program(device: torch.device) -> object:
            return [
                torch.arange(33, device=device),
                torch.arange(10, -7, -3, device=device),
                torch.arange(2**53, 2**53 + 5, device=device),
                torch.arange(0, device=device),
                torch.arange(-1, 1, 0.125, device=device),
                torch.linspace(-2, 3, 33, device=device),
                torch.eye(3, 33, device=device),
            ]

        self._like_cpu(program)

    @cases(dtype=[torch.float64, torch.bfloat16])
    def test_default_dtype(self, dtype: torch.dtype) -> None:
        """`empty` and `empty_strided` follow `torch.set_default_dtype`."""
        torch.set_default_dtype(dtype)
        try:
            made = [torch.empty(2, device=self.device), torch.empty_strided((2,), (1,), device=self.device)]
        finally:
            torch.set_default_dtype(torch.float32)
        self.assert_equal([tensor.dtype for tensor in made], [dtype, dtype])

    @cases(dtype=[torch.float32, torch.int64, torch.uint8])
    def test_empty_strided(self, dtype: torch.dtype) -> None:
        """`empty_strided` gives the strides asked for, and a storage large enough for them."""
        self.require("strided_views", "storages")
        for shape, strides in [((3, 4), (1, 3)), ((3, 4), (16, 3)), ((2, 1, 2), (2, 9, 1)), ((0, 4), (7, 1))]:
            expected = torch.empty_strided(shape, strides, dtype=dtype)
            made = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
            self.assert_equal((made.stride(), made.storage_offset()), (strides, 0))
            expect(
                made.untyped_storage().nbytes() >= expected.untyped_storage().nbytes(),
                "the storage is too small for the strides",
            )
            self.assert_equal(made.copy_(expected.copy_(random_values(shape, dtype))), expected)

    @cases(memory_format=["channels_last", "channels_last_3d", "contiguous_format"])
    def test_memory_format(self, memory_format: str) -> None:
        """Factories, clones and conversions give CPU's strides for each memory format."""
        self.require("strided_views")
        wanted = getattr(torch, memory_format)
        shape = (2, 3, 4, 5, 6)[: 5 if memory_format.endswith("3d") else 4]

        def program(device: torch.device) -> object:
            made = torch.empty(shape, device=device, memory_format=wanted).fill_(1)
            plain = torch.ones(shape, device=device)
            others = [torch.empty_like(made), made.clone(), plain.contiguous(memory_format=wanted)]
            others += [plain.to(memory_format=wanted), torch.zeros_like(plain, memory_format=wanted)]
            return [tensor.stride() for tensor in (made, *others)]

        self._like_cpu(program)

    def test_like_keeps_a_dense_layout(self) -> None:
        """The `*_like` factories choose CPU's strides for permuted, sliced and expanded tensors."""
        self.require("strided_views")

        def program(device: torch.device) -> object:
            base = torch.ones(2, 3, 4, device=device)
            sources = base.permute(2, 0, 1), base[:, :, ::2], base[:1].expand(5, 3, 4)
            return [(torch.ones_like(each), torch.empty_like(each).stride()) for each in sources]

        self._like_cpu(program)
