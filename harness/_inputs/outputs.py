"""The `out=` tensors of a case."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

import torch

from harness._inputs.case import Case, Slot, leaves
from harness._inputs.forms import shuffled
from harness._inputs.layouts import WRITABLE
from harness._inputs.operands import CPU, Operand, awkward
from harness._inputs.subject import Subject

_FORMS = (
    "empty",
    "sliced",
    "offset",
    "contiguous",
    "transposed",
    "input",
    "padded",
    "channels_last",
    "wider",
)


def with_outs(subject: Subject, cases: Iterable[Case], *, plain: bool = False) -> Iterator[Case]:
    """Each case with tensors to write its results to. Their forms take turns."""
    forms = itertools.cycle(["contiguous"] if plain else [*_FORMS[:3], *shuffled(_FORMS[3:])])
    for case in cases:
        try:
            args, kwargs = case.bind([operand.place(CPU).tensor for operand in case.operands], CPU)
            result = subject.fn(*args, **kwargs)
        except Exception:
            yield case  # CPU refuses it again, and says why
            continue
        results = leaves(result)
        if not results or not all(
            type(each) is torch.Tensor and each.layout is torch.strided for each in results
        ):
            continue
        # A kernel with nothing to compute may return before it has resized its output.
        form = (
            "empty"
            if not results[0].numel()
            else next(f for f in forms if _suits(f, subject, case, results[0]))
        )
        label = f"{case.form}, out {form}" if case.form != "plain" else f"out {form}"
        if form == "input":
            yield case.replace(kwargs={**case.kwargs, "out": Slot(0)}, targets=(0,), form=label)
            continue
        targets = tuple(range(len(case.operands), len(case.operands) + len(results)))
        slots = tuple(map(Slot, targets))
        yield case.replace(
            operands=(*case.operands, *(_out(each, form) for each in results)),
            kwargs={**case.kwargs, "out": slots[0] if isinstance(result, torch.Tensor) else slots},
            targets=targets,
            form=label,
        )


def _suits(form: str, subject: Subject, case: Case, result: torch.Tensor) -> bool:
    if form in subject.avoids:
        return False
    if form == "input":
        if not (subject.pointwise and case.args[:1] == (Slot(0),)):
            return False
        first = case.operands[0]
        return (first.values.shape, first.values.dtype) == (result.shape, result.dtype) and not first.on_host
    if form == "wider":
        return subject.takes_scalars and result.dtype in (torch.int32, torch.int64, torch.bool)
    return form not in WRITABLE or WRITABLE[form](result.shape) is not None


def _out(result: torch.Tensor, form: str) -> Operand:
    if form == "empty":
        return Operand(torch.empty(0, dtype=result.dtype), guarded=False)
    dtype = torch.float32 if form == "wider" else result.dtype
    # What it holds must not matter, not even multiplied by zero.
    stale = torch.full(result.shape, math.nan if dtype.is_floating_point else 55, dtype=dtype)
    return awkward(stale, "contiguous" if form == "wider" else form)
