"""Tensors that are built on the device in a given layout, between guard values that must not change."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from harness._inputs.layouts import LAYOUTS, Layout, contiguous
from harness._vendor.tolerances import dtype_name

CPU = torch.device("cpu")

_GUARD_VALUE = 77  # outside the range of every sample, and finite, so that no kernel can skip it as NaN
_GUARD_LENGTH = 40  # longer than the overrun of a kernel that works in blocks of 32


class Placed(NamedTuple):
    tensor: torch.Tensor
    memory: torch.Tensor | None  # its whole storage, flat; None for a sparse or a bare tensor


class Operand:
    """Values with a layout. `.to()` would make most layouts contiguous, so only flat memory is copied."""

    def __init__(
        self,
        values: torch.Tensor,
        layout: Layout | None = None,
        *,
        requires_grad: bool = False,
        on_host: bool = False,
        guarded: bool = True,
    ) -> None:
        self.values = values
        self.size = values.numel()
        self.dense = values.layout is torch.strided
        self.layout = layout or contiguous(values.shape)
        self.requires_grad = requires_grad
        self.on_host = on_host  # an argument that stays on CPU
        self.guarded = guarded

    @classmethod
    def like(cls, tensor: torch.Tensor) -> Operand:
        dense = tensor.layout is torch.strided
        layout = Layout(tensor.stride(), int(tensor.storage_offset())) if dense else None
        return cls(tensor.detach(), layout, requires_grad=tensor.requires_grad)

    def with_layout(self, layout: Layout) -> Operand:
        return Operand(self.values, layout, requires_grad=self.requires_grad, on_host=self.on_host)

    def with_values(self, values: torch.Tensor) -> Operand:
        """A contiguous operand with other values, in the same role."""
        differentiable = values.is_floating_point() or values.is_complex()
        return Operand(values, requires_grad=self.requires_grad and differentiable, on_host=self.on_host)

    @functools.cached_property
    def memory(self) -> torch.Tensor:
        """The storage before any op has run."""
        values, (strides, offset, conj, neg) = self.values, self.layout
        length = offset + self.guarded * _GUARD_LENGTH
        if self.size:
            length += 1 + sum((size - 1) * step for size, step in zip(values.shape, strides, strict=True))
        memory = _guards(length, values.dtype)
        if self.size:
            if 0 in strides:
                values = values[tuple(slice(None if step else 1) for step in strides)]
            values = values.conj() if conj else values
            memory.as_strided(values.shape, strides, offset).copy_(-values if neg else values)
        return memory

    @functools.cached_property
    def _bytes(self) -> torch.Tensor:
        return self.memory.view(torch.uint8)

    def is_intact(self, memory: torch.Tensor | None) -> bool:
        """Whether a copy of the storage is, bit for bit, as it was before any op ran."""
        if memory is None or not memory.numel():
            return True
        return torch.equal(memory.view(torch.uint8), self._bytes)

    def view(self, memory: torch.Tensor) -> torch.Tensor:
        strides, offset, conj, neg = self.layout
        tensor = memory.as_strided(self.values.shape, strides, offset)
        tensor = tensor.conj() if conj else tensor
        return torch._neg_view(tensor) if neg else tensor

    def effective_values(self) -> torch.Tensor:
        """The values that an op sees, which an expanded layout makes differ from `values`."""
        return self.view(self.memory) if self.dense else self.values.to_dense()

    @property
    def is_expanded(self) -> bool:
        return any(
            size > 1 and not step for size, step in zip(self.values.shape, self.layout.strides, strict=True)
        )

    def source(self, bare: bool = False) -> torch.Tensor:
        """The CPU tensor that `place` copies."""
        if not self.dense:
            return self.values
        return self._bare_values if bare else self.memory

    @functools.cached_property
    def _bare_values(self) -> torch.Tensor:
        return self.effective_values().clone(memory_format=torch.contiguous_format)

    def place(self, device: torch.device, bare: bool = False) -> Placed:
        """A `bare` one is a contiguous copy of the values, which asks nothing of the device's views."""
        memory = self.source(bare).to(CPU if self.on_host else device, copy=True)
        if bare or not self.dense:
            return Placed(memory.requires_grad_() if self.requires_grad else memory, None)
        tensor = self.view(memory)
        return Placed(tensor.detach().requires_grad_() if self.requires_grad else tensor, memory)

    def outside(self) -> torch.Tensor:
        """A mask of the elements of `memory` that are not the tensor's."""
        mask = torch.ones(len(self.memory), dtype=torch.bool)
        mask.as_strided(self.values.shape, *self.layout[:2]).fill_(False)
        return mask

    @functools.cached_property
    def summary(self) -> str:
        text = f"{dtype_name(self.values.dtype)}{list(self.values.shape)}"
        if not self.dense:
            return f"{text} {self.values.layout}"
        strides, offset, conj, neg = self.layout
        text += f" strides={list(strides)}" + (f" offset={offset}" if offset else "")
        return (
            text
            + " conj" * conj
            + " neg" * neg
            + " requires_grad" * self.requires_grad
            + " on cpu" * self.on_host
        )


def _guards(length: int, dtype: torch.dtype) -> torch.Tensor:
    if dtype is torch.bool:
        return torch.arange(length) % 3 == 0
    return torch.full((length,), _GUARD_VALUE, dtype=dtype)


def awkward(values: torch.Tensor, form: str) -> Operand:
    """`values` in the layout of that name, or at an offset if their shape does not allow it."""
    return Operand(values, LAYOUTS[form](values.shape) or LAYOUTS["offset"](values.shape))


def random_values(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Seeded by CPU's default generator. Small enough for any dtype, and seldom equal."""
    if dtype is torch.bool:
        return torch.rand(shape) < 0.5
    if dtype.is_complex:
        return (torch.randn(shape, dtype=torch.complex128) * 3).to(dtype)
    if dtype.is_floating_point:
        return (torch.randn(shape, dtype=torch.float64) * 3).to(dtype)
    count = math.prod(shape)
    values = torch.randperm(max(count, 60))[:count].view(*shape, 1)[..., 0] % 60
    return (values - 30 * dtype.is_signed).to(dtype)
