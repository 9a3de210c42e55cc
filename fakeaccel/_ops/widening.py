"""Dtypes that CUDA's kernel for an op takes and CPU's does not. They are computed in a wider one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fakeaccel._ops import library, writes

_HALVES = dict.fromkeys((torch.float16, torch.bfloat16), torch.float32)
_INTEGERS = dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), torch.float64)

# By op, which stands for its backward too: the wider dtype for each that CPU lacks.
_WIDER: dict[str, dict[torch.dtype, torch.dtype]] = {
    "avg_pool3d": _HALVES,
    "_upsample_bilinear2d_aa": _HALVES,
    "_upsample_bicubic2d_aa": _HALVES,
    "multi_margin_loss": _HALVES,
    "multilabel_margin_loss": _HALVES,
    "rrelu_with_noise": {torch.float16: torch.float32},
    "histc": _INTEGERS,
    "abs": {torch.bool: torch.uint8},
    "trace": {torch.bool: torch.uint8},
}
# CUDA has these in complex32, by OpInfo's lists.
_IN_COMPLEX32 = """
    acos acosh angle asin asinh atan atanh cos cosh div exp lerp log logaddexp pow prod rsqrt sigmoid
    sigmoid_backward sin sinh sqrt sum tan tanh tanh_backward trace
"""


def after_refusal(
    op: torch._ops.OpOverload, kernel: Callable[..., Any], error: RuntimeError
) -> Callable[..., Any] | None:
    """What computes a call that CPU's `kernel` has refused, if CUDA would not have.

    These ops are too common to look at the dtypes of every call first.
    """
    if "'ComplexHalf'" in str(error) and op._opname.removesuffix("_") in _IN_COMPLEX32.split():
        return functools.partial(_call_as, op, kernel, torch.complex32, torch.complex64)
    if op._opname == "nansum" and "complex inputs" in str(error):
        return _complex_nansum
    return None


def _complex_nansum(
    tensor: Tensor, dim: list[int] | None = None, keepdim: bool = False, **options: Any
) -> Tensor:
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.complex64))
    total = torch.where(wide.isnan(), 0, wide).sum(dim, keepdim).to(options.get("dtype") or tensor.dtype)
    return total if (out := options.get("out")) is None else out.resize_as_(total).copy_(total)


def widened(op: torch._ops.OpOverload, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """CPU's `kernel` for `op`, with CUDA's dtypes."""
    wider = _WIDER.get(op._opname.removesuffix("_").removesuffix("_forward").removesuffix("_backward"))
    return functools.partial(_call, op, kernel, wider) if wider else kernel


def _call(
    op: torch._ops.OpOverload,
    kernel: Callable[..., Any],
    wider: dict[torch.dtype, torch.dtype],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if (wide := wider.get(narrow := args[0].dtype)) is None:
        return kernel(*args, **kwargs)
    return _call_as(op, kernel, narrow, wide, *args, **kwargs)


def _call_as(
    op: torch._ops.OpOverload,
    kernel: Callable[..., Any],
    narrow: torch.dtype,
    wide: torch.dtype,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = library.by_name(op, args, kwargs)
    converted = {name: _convert(value, narrow, wide) for name, value in given.items()}
    values = list(converted.values())
    result = kernel(*values[: len(args)], **{name: converted[name] for name in kwargs})
    for name in (each.name for each in op._schema.arguments if writes.is_declared(each)):
        if given[name].shape != converted[name].shape:
            given[name].resize_(converted[name].shape)
        given[name].copy_(converted[name])
    if isinstance(result, tuple):
        return tuple(_convert(each, wide, narrow) for each in result)
    if op._opname == "angle":
        wide, narrow = wide.to_real(), narrow.to_real()
    return _convert(result, wide, narrow)


def _convert(value: Any, old: torch.dtype, new: torch.dtype) -> Any:
    if value is old:
        return new
    return value.to(new) if isinstance(value, Tensor) and value.dtype is old else value
