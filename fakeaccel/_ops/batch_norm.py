"""Batch norm whose statistics have another dtype than its weights, which CUDA takes and the CPU does not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from fakeaccel._ops import library

_FORWARD = ("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update")
_BACKWARD = ("native_batch_norm_backward", "batch_norm_backward")
_RUNNING = ("running_mean", "running_var")
_STATISTICS = (*_RUNNING, "save_mean", "save_invstd", "save_var")


def tolerant(op: OpOverload, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """CPU's `kernel` for `op`, which now takes such statistics if `op` is a batch norm."""
    return functools.partial(_call, op, kernel) if op._opname in _FORWARD + _BACKWARD else kernel


def _call(op: OpOverload, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = library.by_name(op, args, {})
    data, weight = given["input"], given["weight"]
    expected = data.dtype if weight is None else weight.dtype
    statistics = {name: given[name] for name in _STATISTICS if given.get(name) is not None}
    if all(each.dtype is expected for each in statistics.values()) or not data.is_floating_point():
        return kernel(*args, **kwargs)
    wide = torch.promote_types(data.dtype, torch.float32)
    widened = {name: each.to(wide) for name, each in statistics.items()}
    for name in ("weight", "bias"):
        if given.get(name) is not None and given[name].dtype is data.dtype:
            widened[name] = given[name].to(wide)
    first, *others = kernel(*(given | widened).values(), **kwargs)
    if op._opname in _BACKWARD:
        return first, *(each.to(expected) if isinstance(each, Tensor) else each for each in others)
    if given.get("training", True):
        for name in statistics:
            given[name].copy_(widened[name])
    return first, *others
