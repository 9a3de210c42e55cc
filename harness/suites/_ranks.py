"""What the suites that run on ranks have in common."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.distributed as dist

from harness._testing.suite import Suite

REDUCTIONS = ("sum", "avg", "product", "min", "max")

_ARITHMETIC = {"product": torch.mul, "min": torch.minimum, "max": torch.maximum}


def contribution(rank: int, shape: int | Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The input of one rank, which any rank can compute.

    Small integers, so that each dtype holds every sum and product exactly, in whatever order it is taken.
    """
    shape = (shape,) if isinstance(shape, int) else shape
    generator = torch.Generator().manual_seed(rank * 1000 + math.prod(shape))
    values = torch.randint(1, 4, tuple(shape), generator=generator)
    signs = torch.randint(2, tuple(shape), generator=generator) * 2 - 1
    return (values * signs if dtype.is_signed else values % 2 if dtype is torch.bool else values).to(dtype)


def reduced(reduction: str, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    total: torch.Tensor = functools.reduce(_ARITHMETIC.get(reduction, torch.add), tensors)
    return total / len(tensors) if reduction == "avg" else total


class _OnRanks(Suite):
    requires: ClassVar[tuple[str, ...]] = ("distributed",)

    def _own_input(self, shape: int | Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return contribution(self.rank, shape, dtype).to(self.device)

    def _all_inputs(
        self, shape: int | Sequence[int], dtype: torch.dtype = torch.float32
    ) -> list[torch.Tensor]:
        return [contribution(rank, shape, dtype) for rank in range(self.world_size)]

    def _output_buffer(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.full(shape, 77, dtype=dtype, device=self.device)

    def _reduce_op(self, reduction: str) -> dist.ReduceOp.RedOpType:
        if reduction in ("avg", "product"):
            self.require(f"reduce_{reduction}")
        return getattr(dist.ReduceOp, reduction.upper())  # type: ignore[no-any-return]
