"""Every op of torch's OpInfo database."""

from __future__ import annotations

import dataclasses
import functools
import unittest
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from harness._inputs import op_facts
from harness._inputs.case import Case, Slot
from harness._inputs.check import check_cases
from harness._inputs.outputs import with_outs
from harness._inputs.plan import BROAD, ROTATING, THOROUGH, Depth, plainest, plan
from harness._inputs.subject import Subject
from harness._testing.compare import widen
from harness._testing.suite import Params, Suite, cases, on_cpu
from harness._vendor.sides import host_side

if TYPE_CHECKING:
    from torch.testing._internal.opinfo.core import OpInfo

_COMMON = (torch.float32, torch.int64, torch.complex64)
_USUAL = (*_COMMON, torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.uint8, torch.bool)


def _pairs(dtypes_of: Callable[[OpInfo], Iterable[torch.dtype]]) -> Callable[[], Iterator[Params]]:
    def pairs() -> Iterator[Params]:
        from harness._inputs.opinfo import OPS

        for name, op in OPS.items():
            for dtype in sorted(dtypes_of(op), key=str):
                yield {"op": name, "dtype": dtype}

    return pairs


def _forward_dtypes(op: OpInfo) -> Iterable[torch.dtype]:
    # Not the device's own lists: for the name "hpu", those are Gaudi's. An op that CPU lacks gets one
    # test, which is skipped and says so.
    return op.supported_dtypes("cpu") or [torch.float32]


def _backward_dtypes(op: OpInfo) -> Iterable[torch.dtype]:
    dtypes = op.supported_backward_dtypes("cpu") if op.supports_autograd else ()
    return [dtype for dtype in dtypes if (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1]


def _in_place_dtypes(op: OpInfo) -> Iterable[torch.dtype]:
    dtypes: Iterable[torch.dtype] = op.supported_dtypes("cpu")
    return () if op.inplace_variant is None else dtypes


def _quick_forward(op: str, dtype: torch.dtype) -> bool:
    return dtype in (_USUAL if op_facts.hand_written(op) else _COMMON)


def _quick_variant(op: str, dtype: torch.dtype) -> bool:
    return dtype is torch.float32 or (dtype is torch.int64 and op_facts.hand_written(op))


def _depth(subject: Subject, *, forward: bool) -> Depth:
    if subject.hand_written and subject.dtype in (_COMMON if forward else _COMMON[:1]):
        return THOROUGH if subject.dtype is not torch.complex64 else BROAD._replace(layout_variants=3)
    if subject.dtype is torch.float32 or (subject.hand_written and subject.dtype in _USUAL and forward):
        return BROAD
    return ROTATING


class Ops(Suite):
    """Each op and dtype against CPU, on torch's samples and on awkward forms of them."""

    @cases(_pairs(_forward_dtypes), quick=_quick_forward)
    def test_forward(self, op: str, dtype: torch.dtype) -> None:
        """The op gives CPU's results, and changes no memory that it should not."""
        with host_side():
            subject = self._subject(op, dtype)
            check_cases(self, subject, self._cases(subject, _depth(subject, forward=True)))

    @cases(_pairs(_backward_dtypes), quick=_quick_variant)
    def test_backward(self, op: str, dtype: torch.dtype) -> None:
        """The op gives CPU's gradients, also for incoming gradients that are not contiguous."""
        self.require("autograd")
        with host_side():
            subject = self._subject(op, dtype)
            chosen = self._cases(subject, _depth(subject, forward=False), requires_grad=True)
            check_cases(self, subject, [case for case in chosen if not _tied(subject, case)], backward=True)

    @cases(_pairs(_in_place_dtypes), quick=_quick_variant)
    def test_in_place(self, op: str, dtype: torch.dtype) -> None:
        """The op's in-place variant writes CPU's results to its first operand, and nowhere else."""
        with host_side():
            subject = self._subject(op, dtype, in_place=True)
            check_cases(self, subject, self._cases(subject, _depth(subject, forward=False), in_place=True))

    @cases(_pairs(lambda op: op.supported_dtypes("cpu") if op.supports_out else ()), quick=_quick_variant)
    def test_out(self, op: str, dtype: torch.dtype) -> None:
        """The op writes CPU's results to `out=` tensors that are empty, strided or one of its inputs."""
        with host_side():
            avoids = op_facts.forms_to_avoid(op, out=True)
            subject = dataclasses.replace(self._subject(op, dtype), avoids=avoids)
            depth = BROAD if _depth(subject, forward=False) is THOROUGH else ROTATING
            chosen = self._cases(subject, depth._replace(samples=max(depth.samples, 5), first=("zero_size",)))
            check_cases(self, subject, with_outs(subject, chosen, plain=self._trial.basic))

    def _subject(self, op: str, dtype: torch.dtype, *, in_place: bool = False) -> Subject:
        from harness._inputs.opinfo import OPS, subject_of

        if not OPS[op].supported_dtypes("cpu"):
            raise unittest.SkipTest(f"{op} has no CPU kernel to be compared with")
        if op_facts.cpu_only(op) and self.device.type != "cpu":
            raise unittest.SkipTest(f"torch has {op} on CPU alone")
        if op in op_facts.NEEDS:
            self.require(op_facts.NEEDS[op])
        return subject_of(op, dtype, in_place=in_place)

    @on_cpu("building the inputs")
    def _cases(
        self, subject: Subject, depth: Depth, *, requires_grad: bool = False, in_place: bool = False
    ) -> list[Case]:
        from harness._inputs.opinfo import block_samples, samples_of

        generate = functools.partial(samples_of, subject.name, subject.dtype, requires_grad)
        deep = depth.forms > ROTATING.forms and not self._trial.basic
        samples = generate() if deep else generate(limit=60)
        sized = []
        if deep:
            sized = list(block_samples(subject.name, subject.dtype, requires_grad, depth is THOROUGH))
        if in_place:
            samples, sized = (
                [case.replace(targets=(0,)) for case in group if case.args[0] == Slot(0)]
                for group in (samples, sized)
            )
        if self._trial.basic:
            return plainest(subject, samples)
        # Few gradients are specified at NaN, and overflow turns one into the other.
        without = {"special_values", "extreme_values"} if requires_grad else set()
        return plan(subject, samples, depth, without) + sized if samples else sized


def _tied(subject: Subject, case: Case) -> bool:
    if not subject.picks_one:
        return False
    values = widen(case.operands[0].effective_values())
    return len(values.unique()) < values.numel()
