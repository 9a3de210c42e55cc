"""What each collective computes from its ranks' bytes. Reductions fold in rank order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fakeaccel._collectives.calls import Call

# Gives the bytes for each output of one rank.
Results = Callable[[int], Sequence[bytes]]

_UFUNCS: dict[str, Any] = {
    "MIN": np.minimum,
    "MAX": np.maximum,
    "PRODUCT": np.multiply,
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}
_TORCH_OPS: dict[str, Any] = {"MIN": torch.minimum, "MAX": torch.maximum, "PRODUCT": torch.mul}


def reduce(parts: Sequence[bytes], dtype: torch.dtype, reduction: str) -> bytes:
    """Combine one buffer from each rank."""
    if not parts[0]:
        return b""
    dtype = dtype.to_real()
    # numpy is far quicker on small arrays, and has the unsigned arithmetic that torch lacks.
    numpy_type = np.bool_ if dtype is torch.bool else getattr(np, str(dtype).removeprefix("torch."), None)
    if numpy_type is None or (dtype is torch.float16 and reduction == "AVG"):
        return _reduce_narrow_floats(parts, dtype, reduction)
    combine = _UFUNCS.get(reduction, np.add)
    total = np.frombuffer(parts[0], numpy_type).copy()
    with np.errstate(all="ignore"):
        for part in parts[1:]:
            combine(total, np.frombuffer(part, numpy_type), out=total)
        if reduction == "AVG":
            total = total / numpy_type(len(parts)) if dtype.is_floating_point else _divide(total, len(parts))
    return total.tobytes()


def _divide(total: np.ndarray[Any, Any], count: int) -> np.ndarray[Any, Any]:
    """Integer division that rounds towards zero, as a device's does."""
    wide = total.astype(np.int64 if total.dtype.kind == "i" else np.uint64)
    divisor = wide.dtype.type(count)
    quotient: np.ndarray[Any, Any] = (wide - np.fmod(wide, divisor)) // divisor
    return quotient.astype(total.dtype)


def _reduce_narrow_floats(parts: Sequence[bytes], dtype: torch.dtype, reduction: str) -> bytes:
    # An average must not overflow on the way, and torch has no arithmetic in float8.
    working = torch.float32 if reduction == "AVG" or dtype.itemsize == 1 else dtype
    tensors = (torch.frombuffer(bytearray(part), dtype=dtype).to(working) for part in parts)
    total = functools.reduce(_TORCH_OPS.get(reduction, torch.add), tensors)
    if reduction == "AVG":
        total = total / len(parts)
    return total.to(dtype).view(torch.uint8).numpy().tobytes()


def _reduced(calls: Sequence[Call]) -> list[bytes]:
    first = calls[0]
    assert first.reduction is not None
    return [
        reduce([call.inputs[position] for call in calls], spec.dtype, first.reduction)
        for position, spec in enumerate(first.specs)
    ]


def _root(calls: Sequence[Call]) -> Call:
    assert calls[0].root is not None
    return calls[calls[0].root]


def _all_reduce(calls: Sequence[Call]) -> Results:
    totals = _reduced(calls)
    return lambda rank: totals


def _broadcast(calls: Sequence[Call]) -> Results:
    return lambda rank: _root(calls).inputs


def _gather(calls: Sequence[Call]) -> Results:
    parts = [part for call in calls for part in call.inputs]
    return lambda rank: parts


def _gather_joined(calls: Sequence[Call]) -> Results:
    wholes = [b"".join(parts) for parts in zip(*(call.inputs for call in calls), strict=True)]
    return lambda rank: wholes


def _scatter(calls: Sequence[Call]) -> Results:
    return lambda rank: [_root(calls).inputs[rank]]


def _reduce_scatter(calls: Sequence[Call]) -> Results:
    totals = _reduced(calls)
    return lambda rank: [totals[rank]]


def _reduce_scatter_joined(calls: Sequence[Call]) -> Results:
    totals = [(total, len(total) // len(calls)) for total in _reduced(calls)]
    return lambda rank: [total[rank * share : (rank + 1) * share] for total, share in totals]


def _all_to_all(calls: Sequence[Call]) -> Results:
    return lambda rank: [call.inputs[rank] for call in calls]


def _all_to_all_joined(calls: Sequence[Call]) -> Results:
    return lambda rank: [b"".join(call.inputs[rank] for call in calls)]


# For each op, a function of every rank's call. One that moves no data is not here.
COLLECTIVES: dict[str, Callable[[Sequence[Call]], Results]] = {
    "all_reduce": _all_reduce,
    "reduce": _all_reduce,
    "broadcast": _broadcast,
    "all_gather": _gather,
    "all_gather_coalesced": _gather,
    "gather": _gather,
    "all_gather_into_tensor": _gather_joined,
    "gather_into_tensor": _gather_joined,
    "scatter": _scatter,
    "reduce_scatter": _reduce_scatter,
    "reduce_scatter_tensor": _reduce_scatter_joined,
    "all_to_all": _all_to_all,
    "all_to_all_single": _all_to_all_joined,
}
