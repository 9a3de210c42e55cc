"""Telling a wrong value from one that was only rounded otherwise than on CPU.

It is asked only after a plain comparison has failed, so it may be slow.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import torch

from harness._inputs.case import Case, map_leaves
from harness._inputs.operands import Operand
from harness._inputs.subject import Subject
from harness._testing.compare import far_apart, widen
from harness._vendor.tolerances import Tolerance

_TRIALS = 4

# Runs a case on CPU and gives the output in question, or None if CPU refuses.
Rerun = Callable[[Case], "torch.Tensor | None"]


def unexplained(
    subject: Subject,
    case: Case,
    rerun: Rerun,
    actual: torch.Tensor,
    expected: torch.Tensor,
    tolerance: Tolerance,
) -> torch.Tensor:
    """A mask of the elements of `actual` that neither rounding nor another of CPU's kernels explains."""
    wrong = far_apart(actual, expected, tolerance)

    # CPU's own kernels take other paths for other layouts, and those do not always agree.
    if (plain := rerun(densified(case))) is not None:
        wrong &= far_apart(actual, plain, tolerance)
    if not (_inexact(expected.dtype) and wrong.any()):
        return wrong

    # The device may be nearer to the truth than CPU is, or as far from it on the other side.
    wide = case.replace(args=map_leaves(_wider, case.args), kwargs=map_leaves(_wider, case.kwargs))
    if (truth := rerun(densified(wide, widen))) is None:
        return wrong
    truth = widen(truth)
    slack = 2 * _distance(widen(expected), truth)
    if not subject.pointwise:
        slack += _sensitivity(subject, case, wide, rerun, truth)
    return wrong & far_apart(actual, truth.to(expected.dtype), tolerance, slack)


def _sensitivity(subject: Subject, case: Case, wide: Case, rerun: Rerun, truth: torch.Tensor) -> torch.Tensor:
    """How far the result moves when the inputs move by a rounding error.

    In float64 that shows what another order of sums may cost. In the op's own dtype it shows a formula
    that cancels, where CPU may have been near the truth by luck.
    """
    eps = torch.finfo(subject.dtype if _inexact(subject.dtype) else torch.float32).eps
    # Narrow dtypes are computed in float32 and rounded once. In wide ones, errors build up.
    step, margin = (eps, 3) if eps > 1e-4 else (16 * eps, 8)
    spread = torch.zeros(truth.shape, dtype=torch.float64)
    for trial, (base, widened) in itertools.product(range(1, _TRIALS + 1), [(wide, True), (case, False)]):
        perturb = functools.partial(_perturbed, step=step, trial=trial, widened=widened)
        if (moved := rerun(densified(base, perturb))) is not None:
            spread = spread.maximum(_distance(widen(moved), truth))
    return margin * (spread + spread.median())


def _perturbed(values: torch.Tensor, step: float, trial: int, widened: bool) -> torch.Tensor:
    # A function of the value, so that equal elements stay equal and symmetric matrices symmetric.
    wide = widen(values)
    moved = wide * (1 + step * torch.sin(wide.abs() * 7919.0 * trial).nan_to_num(0))
    return moved if widened else moved.to(values.dtype)


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a - b).abs().nan_to_num(0, 0, 0)


def densified(case: Case, change: Callable[[torch.Tensor], torch.Tensor] = torch.clone) -> Case:
    """The case with contiguous operands, whose inexact values have passed through `change`."""

    def convert(operand: Operand) -> Operand:
        if not (operand.dense and operand.guarded):
            return operand
        values = operand.effective_values()
        return operand.with_values(change(values) if _inexact(values.dtype) else values)

    return case.replace(operands=tuple(map(convert, case.operands)))


def _inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _wider(leaf: object) -> object:
    if isinstance(leaf, torch.dtype) and _inexact(leaf):
        return torch.complex128 if leaf.is_complex else torch.float64
    return leaf
