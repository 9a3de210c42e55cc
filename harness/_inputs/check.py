"""Comparing a subject with CPU on each of its cases."""

from __future__ import annotations

import functools
import unittest
from collections.abc import Callable, Iterable
from typing import Any

import torch

from harness._errors import Mismatch, headline
from harness._inputs.case import DEVICE, Case, leaves
from harness._inputs.observe import Observation, observe
from harness._inputs.operands import CPU
from harness._inputs.rounding import densified, unexplained
from harness._inputs.subject import Subject
from harness._ranks.watchdog import watchdog
from harness._testing.compare import check_metadata, check_values, far_apart, identical, widen
from harness._testing.suite import Suite
from harness._vendor.tolerances import EXACT, Tolerance


class FailedCase(Mismatch):
    """What went wrong, with the input that showed it."""

    def __init__(self, symptom: str, detail: str, form: str, size: int, call: str) -> None:
        super().__init__(symptom, detail)
        self.args = symptom, detail, form, size, call
        self.form, self.size, self.call = form, size, call
        self.replay: Callable[[], object] | None = None

    def __str__(self) -> str:
        return f"{super().__str__()}\nsmallest failing input ({self.form}): {self.call}"


class _CaseSkipped(Exception):
    """The case says nothing about the device."""


def check_cases(suite: Suite, subject: Subject, cases: Iterable[Case], *, backward: bool = False) -> None:
    """Try the cases from the smallest up, and raise for the first that fails."""
    checked, reason = 0, "torch has no sample for it"
    for case in sorted(cases, key=lambda case: case.size):
        watchdog.note(functools.partial(case.describe, subject.name, values=False))
        try:
            _CaseCheck(suite, subject, case, backward).run()
            checked += 1
        except _CaseSkipped as skipped:
            reason = str(skipped)
        except Exception as error:
            symptom, detail = (
                (error.symptom, error.detail) if isinstance(error, Mismatch) else (headline(error), "")
            )
            failure = FailedCase(symptom, detail, case.form, case.size, case.describe(subject.name))
            failure.replay = functools.partial(observe, subject, case, suite.device, backward=backward)
            raise failure from (None if isinstance(error, Mismatch) else error)
    if not checked:
        raise unittest.SkipTest(reason)


class _CaseCheck:
    def __init__(self, suite: Suite, subject: Subject, case: Case, backward: bool) -> None:
        self.suite, self.subject, self.case, self.backward = suite, subject, case, backward
        self.written: list[int] = []

    def run(self) -> None:
        case = self.case
        self._require([operand.values for operand in case.operands], leaves((case.args, case.kwargs)))
        state = torch.get_rng_state()
        try:
            expected = self._observe(case, CPU)
        except Exception as error:
            raise _CaseSkipped(f"CPU refuses it ({headline(error)})") from None
        self._require(expected.outputs)
        random = not torch.equal(state, torch.get_rng_state())
        # A draw may leave its target as it was, by chance.
        returned = {view.operand for view in expected.views if view and random}
        self.written = [
            index
            for index, memory in enumerate(expected.memories)
            if index in case.targets or index in returned or not _intact(memory, case, index)
        ]
        try:
            self._compare(expected, random)
        except Exception:
            if not self._cpu_is_reliable(expected, random):
                raise _CaseSkipped("CPU mishandles it") from None
            raise

    def _cpu_is_reliable(self, expected: Observation, random: bool) -> bool:
        """Whether CPU is right about this case. Some of its kernels mistake an awkward layout too."""
        case = self.case
        if any(case.operands[index].is_expanded for index in self.written):
            return False
        try:
            self._check_memory(expected)
            if not (random or self.subject.uninitialised or self.subject.sees_memory):
                plain = densified(case)
                wanted = self._results(plain, self._observe(plain, CPU))
                return not any(map(self._clearly_differ, self._results(case, expected), wanted))
        except Mismatch:
            return False
        except Exception:
            pass
        return True

    def _clearly_differ(self, one: object, other: torch.Tensor) -> bool:
        if not isinstance(one, torch.Tensor):
            return False
        if one.shape != other.shape:
            return True
        slack = 0.05 * float(widen(other).abs().nan_to_num(0, 0, 0).max()) if one.numel() else 0.0
        return bool(far_apart(one, other, self._tolerance(one.dtype), slack).any())

    def _compare(self, expected: Observation, random: bool) -> None:
        if random:
            self.suite._seed(self.case.size)
        actual = self._observe(self.case, self.suite.device)

        self._check_structure(actual, expected)
        if self.subject.uninitialised:
            return
        self._check_memory(actual)
        if random:
            self._check_repeats(actual)
        else:
            self._check_values(actual, expected)

    def _observe(self, case: Case, device: torch.device) -> Observation:
        return observe(self.subject, case, device, backward=self.backward)

    def _require(self, *groups: Iterable[object]) -> None:
        support = self.suite._support
        for item in (item for group in groups for item in group):
            if isinstance(item, torch.Tensor) and item.layout is not torch.strided:
                feature = "sparse" if item.is_sparse else "sparse_compressed"
                if reason := support.why_not(feature):
                    raise _CaseSkipped(reason)
            dtype = item.dtype if isinstance(item, torch.Tensor) else item
            if isinstance(dtype, torch.dtype) and not support.may_use(dtype):
                raise _CaseSkipped(support.why_not(dtype))

    def _name(self, index: int) -> str:
        if self.backward:
            inputs = [number for number, operand in enumerate(self.case.operands) if operand.requires_grad]
            return f"the gradient of t{inputs[index]}"
        return f"output {index}"

    def _check_structure(self, actual: Observation, expected: Observation) -> None:
        case, device = self.case, self.suite.device
        if len(actual.outputs) != len(expected.outputs):
            raise Mismatch(
                "wrong result", f"{len(actual.outputs)} outputs, for CPU's {len(expected.outputs)}"
            )
        on_device = any(leaf is DEVICE for leaf in leaves((case.args, case.kwargs))) or any(
            not operand.on_host for operand in case.operands
        )
        for index, (got, wanted) in enumerate(zip(actual.outputs, expected.outputs, strict=True)):
            name = self._name(index)
            if type(got) is not type(wanted):
                raise Mismatch("wrong result", f"{name} is a {type(got)}, and should be a {type(wanted)}")
            if not isinstance(got, torch.Tensor):
                continue
            check_metadata(got, wanted, name)
            if on_device and actual.devices[index] != device:
                raise Mismatch("wrong device", f"{name} is on {actual.devices[index]}, not on {device}")
            view, right = actual.views[index], expected.views[index]
            if view != right and not (view and right and not case.operands[right.operand].guarded):
                raise Mismatch("wrong aliasing", f"{name} is {view or 'new'}, and should be {right or 'new'}")

    def _check_memory(self, actual: Observation) -> None:
        for index, (operand, memory) in enumerate(zip(self.case.operands, actual.memories, strict=True)):
            if memory is None or not operand.guarded or _intact(memory, self.case, index):
                continue
            outside = operand.outside()
            if memory.shape != outside.shape or not identical(
                widen(memory)[outside], widen(operand.memory)[outside]
            ):
                raise Mismatch("stray write", f"memory next to t{index} was overwritten")
            if index not in self.written:
                raise Mismatch("changed input", f"t{index} was overwritten")

    def _check_repeats(self, first: Observation) -> None:
        """Random values cannot be CPU's. The random suite tests how they are distributed."""
        self.suite._seed(self.case.size)
        second = self._observe(self.case, self.suite.device)
        for index, (one, other) in enumerate(zip(first.outputs, second.outputs, strict=True)):
            if isinstance(one, torch.Tensor):
                name = f"{self._name(index)} of a second call from the same seed"
                check_values(other, one, self._tolerance(one.dtype).times(8), name)

    def _results(self, case: Case, seen: Observation) -> list[Any]:
        """The outputs, and after them the operands that were written along the way."""
        outputs = seen.outputs
        if self.subject.canonical and not self.backward:
            before = [operand.effective_values() for operand in case.operands]
            outputs = self.subject.canonical(*case.bind(before, CPU), outputs)
        memories = [(case.operands[i], seen.memories[i]) for i in self.written if i not in case.targets]
        return [*outputs, *(operand.view(memory) for operand, memory in memories if memory is not None)]

    def _check_values(self, actual: Observation, expected: Observation) -> None:
        results = zip(self._results(self.case, actual), self._results(self.case, expected), strict=True)
        for index, (got, wanted) in enumerate(results):
            name = self._name(index) if index < len(actual.outputs) else "an operand that the op updates"
            if isinstance(wanted, torch.Tensor):
                excuse = functools.partial(self._unexplained, index, got, wanted)
                check_values(got, wanted, self._tolerance(wanted.dtype), name, excuse)
            elif got != wanted and not (got != got and wanted != wanted):
                raise Mismatch("wrong values", f"{name} is {got!r}, and should be {wanted!r}")

    def _tolerance(self, dtype: torch.dtype) -> Tolerance:
        tolerances, subject = self.suite._support.tolerances, self.subject
        tolerance = tolerances.of(dtype, subject.name)
        if not (dtype.is_floating_point or dtype.is_complex):
            return tolerance
        # A result is no more precise than what it was computed from.
        for source in {subject.dtype, *(operand.values.dtype for operand in self.case.operands)}:
            if source.is_floating_point or source.is_complex:
                tolerance = tolerance.or_looser(tolerances.of(source, subject.name))
        return tolerance.or_looser(subject.floor if dtype.itemsize > 1 else EXACT)

    def _unexplained(
        self, index: int, got: torch.Tensor, wanted: torch.Tensor, wrong: torch.Tensor
    ) -> torch.Tensor:
        if self.case.finite_only:
            if not (wanted.is_floating_point() or wanted.is_complex()) and self.case.form == "special_values":
                return torch.zeros_like(wrong)
            wrong = wrong & widen(got).isfinite() & widen(wanted).isfinite()
            if not wrong.any():
                return wrong

        def rerun(case: Case) -> torch.Tensor | None:
            try:
                result: torch.Tensor = self._results(case, self._observe(case, CPU))[index]
            except Exception:
                return None
            return result if result.shape == wanted.shape else None

        return wrong & unexplained(self.subject, self.case, rerun, got, wanted, self._tolerance(wanted.dtype))


def _intact(memory: torch.Tensor | None, case: Case, index: int) -> bool:
    if memory is None or not len(memory):
        return True
    return torch.equal(memory.view(torch.uint8), case.operands[index].memory.view(torch.uint8))
