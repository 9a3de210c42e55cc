"""Comparing two CPU tensors. Nothing here runs on the device, whose kernels are under test."""

from __future__ import annotations

from collections.abc import Callable

import torch

from harness._errors import Mismatch
from harness._vendor.tolerances import EXACT, Tolerance, dtype_name

_SHOWN = 24  # elements; a larger tensor is not printed


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in a dtype that has every kernel."""
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.to(torch.float64 if tensor.is_floating_point() else torch.int64)


def identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors of one shape and dtype hold the same values, NaN being equal to itself."""
    if a.dtype is torch.complex32 or (a.is_floating_point() and a.itemsize == 1):
        a, b = widen(a), widen(b)
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


def far_apart(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, slack: torch.Tensor | float = 0.0
) -> torch.Tensor:
    """A mask of the elements that differ by more than the tolerance and the slack allow."""
    actual, expected = widen(actual), widen(expected)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if actual.is_complex():  # which of NaN and infinity a complex function overflows to is not specified
        same |= ~actual.isfinite() & ~expected.isfinite()
    elif not actual.is_floating_point() and not any(tolerance):
        return ~same
    allowed = tolerance.atol + tolerance.rtol * expected.abs() + slack
    return ~(same | (expected.isfinite() & ((actual - expected).abs() <= allowed)))


def check_metadata(actual: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    if actual.dtype != expected.dtype:
        got, wanted = dtype_name(actual.dtype), dtype_name(expected.dtype)
        mismatch = Mismatch("wrong dtype", f"{what} is {got}, and should be {wanted}")
    elif actual.shape != expected.shape:
        mismatch = Mismatch(
            "wrong shape", f"{what} is {list(actual.shape)}, and should be {list(expected.shape)}"
        )
    else:
        return
    mismatch.compared = actual, expected, EXACT
    raise mismatch


def check_values(
    actual: torch.Tensor,
    expected: torch.Tensor,
    tolerance: Tolerance,
    what: str,
    excuse: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> None:
    """Raise `Mismatch` unless the values agree. `excuse` may clear some of the mask of those that do not."""
    if identical(actual, expected):
        return
    wrong = far_apart(actual, expected, tolerance)
    if excuse and wrong.any():
        wrong = excuse(wrong)
    if wrong.any():
        mismatch = Mismatch("wrong values", describe_difference(actual, expected, wrong, what, tolerance))
        mismatch.compared = actual, expected, tolerance
        raise mismatch


def describe_difference(
    actual: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor, what: str, tolerance: Tolerance
) -> str:
    actual, expected = widen(actual), widen(expected)
    first = tuple(wrong.nonzero()[0].tolist())
    text = (
        f"{what} differs in {int(wrong.sum())} of {wrong.numel()} elements; at {list(first)} it is "
        f"{actual[first].item()}, and should be {expected[first].item()}"
    )
    if any(tolerance):
        text += f" (rtol {tolerance.rtol:g}, atol {tolerance.atol:g})"
    if 1 < actual.numel() <= _SHOWN:
        text += f"\n  got:      {show(actual)}\n  expected: {show(expected)}"
    return text


def show(tensor: torch.Tensor) -> str:
    """A small tensor's values on one line."""
    if tensor.numel() > _SHOWN:
        return "..."
    if not tensor.numel():
        return "[]"
    if tensor.dim():
        return f"[{', '.join(map(show, tensor))}]"
    value = tensor.item()
    return f"{value:.7g}" if isinstance(value, (float, complex)) else str(value)
