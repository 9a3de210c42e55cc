"""Integer division by zero, which raises on the CPU and gives an unspecified value on CUDA."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload


def tolerant(op: OpOverload, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """CPU's `kernel` for `op`, which now takes zero divisors if `op` divides integers."""
    name = op._opname.removesuffix("_")
    if name in ("floor_divide", "fmod", "remainder") or (name == "div" and "mode" in op._overloadname):
        return functools.partial(_divide, kernel)
    return kernel


def _divide(kernel: Callable[..., Any], dividend: Any, divisor: Any, /, **options: Any) -> Any:
    dtype = torch.result_type(dividend, divisor)
    if dtype.is_floating_point or dtype.is_complex or options.get("rounding_mode", "") is None:
        return kernel(dividend, divisor, **options)
    zeros = torch.as_tensor(divisor, device="cpu").to(dtype) == 0
    if not zeros.any():
        return kernel(dividend, divisor, **options)
    result = kernel(dividend, divisor.masked_fill(zeros, 1) if isinstance(divisor, Tensor) else 1, **options)
    return result.masked_fill_(zeros, -1)  # all bits set, which no caller takes for a right answer
