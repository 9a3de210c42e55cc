"""Comparing a subject with CPU on each of its cases."""

from __future__ import annotations

import functools
import unittest
from collections.abc import Iterable
from typing import Any

import torch

from harness._errors import Mismatch, ReferenceFailed, headline
from harness._inputs.case import DEVICE, Case, leaves
from harness._inputs.form_log import FailedCase, FormLog, forms_of
from harness._inputs.observe import GRADIENT_FORMS, Observation, Site, observe
from harness._inputs.operands import CPU
from harness._inputs.rounding import densified, unexplained
from harness._inputs.subject import Subject
from harness._ranks.watchdog import watchdog
from harness._testing.compare import check_metadata, check_values, far_apart, identical, widen
from harness._testing.suite import Suite, on_cpu
from harness._vendor.preflight import device_works
from harness._vendor.sides import device_side
from harness._vendor.tolerances import EXACT, Tolerance


class CaseSkipped(Exception):
    """The case says nothing about the device."""


def check_cases(suite: Suite, subject: Subject, cases: Iterable[Case], *, backward: bool = False) -> None:
    """Try each form's cases from the smallest up, until one fails. Raise for the most telling failure."""
    trial, support = suite._trial, suite._support
    bare = trial.basic or support.why_not("strided_views") is not None
    site = Site(
        suite.device,
        functools.partial(device_side, suite.harness),
        addresses=not bare and not support.why_not("storages"),
        gradient_forms=tuple(form for form in GRADIENT_FORMS if not support.why_not_form(form)),
    )
    log, reason = FormLog(trial.excused), "torch has no sample for it"
    for case in sorted(cases, key=lambda case: case.size):
        if (forms := forms_of(case)) in log.failures:
            continue
        try:
            for form in () if trial.basic else forms:
                if why := support.why_not_form(form):
                    log.skipped.add(form)
                    raise CaseSkipped(why)
            check = CaseCheck(suite, subject, _bare(case) if bare else case, site, backward)
            check.run()
            log.passed.update(forms)
        except CaseSkipped as skipped:
            reason = str(skipped)
        except ReferenceFailed:
            raise
        except Exception as error:
            log.failures[forms] = check.failure(error)
            if not isinstance(error, Mismatch) and not device_works(suite.harness):
                raise log.failures[forms] from error
    trial.forms = log.outcomes()
    if (failure := log.main_failure()) is not None:
        raise failure
    if not log.passed:
        raise unittest.SkipTest(reason)


def _bare(case: Case) -> Case:
    with on_cpu("building the inputs"):
        return densified(case).replace(bare=True)


class CaseCheck:
    """One case, on CPU and on the device."""

    def __init__(self, suite: Suite, subject: Subject, case: Case, site: Site, backward: bool) -> None:
        self.suite, self.subject, self.case, self.site, self.backward = suite, subject, case, site, backward
        self.host = Site(gradient_forms=site.gradient_forms)
        self.arguments = leaves((case.args, case.kwargs))
        self.written: list[int] = []
        self.result_count = 0  # of the values that are compared, before the operands that the op updates
        self.looking_at: tuple[str, int] | None = None  # what is being compared, and its index

    def run(self) -> None:
        case = self.case
        watchdog.note(functools.partial(case.describe, self.subject.name, values=False))
        self._require([operand.values for operand in case.operands], self.arguments)
        state = torch.get_rng_state()
        try:
            expected = self._observe(case, self.host)
        except Exception as error:
            raise CaseSkipped(f"CPU refuses it ({headline(error)})") from None
        self._require(expected.outputs)
        random = not torch.equal(state, torch.get_rng_state())
        # A draw may leave its target as it was, by chance.
        returned = {view.operand for view in expected.views if view and random}
        self.written = [
            index
            for index, memory in enumerate(expected.memories)
            if index in case.targets or index in returned or not case.operands[index].is_intact(memory)
        ]
        if self.suite._trial.before_case:
            self.suite._trial.before_case(self)
        try:
            self._compare(expected, random)
        except Exception:
            looking_at = self.looking_at
            if not self._cpu_is_reliable(expected, random):
                raise CaseSkipped("CPU mishandles it") from None
            self.looking_at = looking_at
            raise

    def replay(self) -> None:
        self._observe(self.case, self.site)

    def failure(self, error: Exception) -> FailedCase:
        case = self.case
        symptom, detail = (
            (error.symptom, error.detail) if isinstance(error, Mismatch) else (headline(error), "")
        )
        failure = FailedCase(symptom, detail, case.form, case.size, case.describe(self.subject.name))
        failure.check = self
        failure.__cause__ = None if isinstance(error, Mismatch) else error
        failure.compared = error.compared if isinstance(error, Mismatch) else None
        return failure

    def _cpu_is_reliable(self, expected: Observation, random: bool) -> bool:
        """Whether CPU is right about this case. Some of its kernels mistake an awkward layout too."""
        case = self.case
        if any(case.operands[index].is_expanded for index in self.written):
            return False
        try:
            self._check_memory(expected)
            if not (random or self.subject.uninitialised or self.subject.sees_memory):
                plain = densified(case)
                wanted = self._results(plain, self._observe(plain, self.host))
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
        basic = self.suite._trial.basic
        repeats = random and not basic and self._seed()
        actual = self._observe(self.case, self.site)

        self.looking_at = "output", 0
        self._check_structure(actual, expected)
        if self.subject.uninitialised:
            return
        if not basic:
            self._check_memory(actual)
        if repeats:
            self._check_repeats(actual)
        elif not random:
            self._check_values(actual, expected)
        self._check_targets(actual, expected)

    def _seed(self) -> bool:
        """Seed the device, if it has a way."""
        if self.site.device.type != "cpu" and not hasattr(self.suite.module, "manual_seed_all"):
            return False
        with self.site.context():
            self.suite._seed(self.case.size)
        return True

    def _observe(self, case: Case, site: Site) -> Observation:
        return observe(self.subject, case, site, backward=self.backward)

    def _require(self, *groups: Iterable[object]) -> None:
        support = self.suite._support
        for item in (item for group in groups for item in group):
            if isinstance(item, torch.Tensor) and item.layout is not torch.strided:
                feature = "sparse" if item.is_sparse else "sparse_compressed"
                if reason := support.why_not(feature):
                    raise CaseSkipped(reason)
            if support.dtypes is None:
                continue
            dtype = item.dtype if isinstance(item, torch.Tensor) else item
            if isinstance(dtype, torch.dtype) and not support.may_use(dtype):
                raise CaseSkipped(support.why_not(dtype))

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
        on_device = any(leaf is DEVICE for leaf in self.arguments) or any(
            not operand.on_host for operand in case.operands
        )
        for index, (got, wanted) in enumerate(zip(actual.outputs, expected.outputs, strict=True)):
            name, self.looking_at = self._name(index), ("output", index)
            tensors = isinstance(got, torch.Tensor) and isinstance(wanted, torch.Tensor)
            if not tensors and type(got) is not type(wanted):
                raise Mismatch("wrong result", f"{name} is a {type(got)}, and should be a {type(wanted)}")
            if not isinstance(got, torch.Tensor):
                continue
            check_metadata(got, wanted, name)
            if on_device and not _same_place(actual.devices[index], device):
                raise Mismatch("wrong device", f"{name} is on {actual.devices[index]}, not on {device}")
            if not self.site.addresses:
                continue
            view, right = actual.views[index], expected.views[index]
            if view != right and not (view and right and not case.operands[right.operand].guarded):
                raise Mismatch("wrong aliasing", f"{name} is {view or 'new'}, and should be {right or 'new'}")

    def _check_memory(self, actual: Observation) -> None:
        for index, (operand, memory) in enumerate(zip(self.case.operands, actual.memories, strict=True)):
            if memory is None or not operand.guarded or operand.is_intact(memory):
                continue
            outside, self.looking_at = operand.outside(), ("operand", index)
            if memory.shape != outside.shape or not identical(
                widen(memory)[outside], widen(operand.memory)[outside]
            ):
                raise Mismatch("stray write", f"memory next to t{index} was overwritten")
            if index not in self.written:
                raise Mismatch("changed input", f"t{index} was overwritten")

    def _check_targets(self, actual: Observation, expected: Observation) -> None:
        """Where aliasing cannot be seen, a tensor that the op is to write must hold what the op returned."""
        for index, view in enumerate(expected.views if actual.targets else ()):
            if view and view.operand in actual.targets:
                target, name = actual.targets[view.operand], f"t{view.operand} after the call"
                self.looking_at = "target", view.operand
                check_metadata(target, actual.outputs[index], name)
                check_values(target, actual.outputs[index], EXACT, name)

    def _check_repeats(self, first: Observation) -> None:
        """Random values cannot be CPU's. The random suite tests how they are distributed."""
        self._seed()
        second = self._observe(self.case, self.site)
        for index, (one, other) in enumerate(zip(first.outputs, second.outputs, strict=True)):
            if isinstance(one, torch.Tensor):
                self.looking_at = "repeat", index
                name = f"{self._name(index)} of a second call from the same seed"
                check_values(other, one, self._tolerance(one.dtype).times(8), name)

    def _results(self, case: Case, seen: Observation) -> list[Any]:
        """The outputs, and after them the operands that were written along the way."""
        outputs = seen.outputs
        if self.subject.canonical and not self.backward:
            before = [operand.effective_values() for operand in case.operands]
            outputs = self.subject.canonical(*case.bind(before, CPU), outputs)
        memories = [(case.operands[i], seen.memories[i]) for i in self.updated]
        return [*outputs, *(operand.view(memory) for operand, memory in memories if memory is not None)]

    @property
    def updated(self) -> list[int]:
        """The operands that the op writes but does not return, such as running statistics."""
        return [index for index in self.written if index not in self.case.targets]

    def _check_values(self, actual: Observation, expected: Observation) -> None:
        right = self._results(self.case, expected)
        self.result_count = len(right) - len(self.updated)
        results = zip(self._results(self.case, actual), right, strict=True)
        for index, (got, wanted) in enumerate(results):
            name = self._name(index) if index < len(actual.outputs) else "an operand that the op updates"
            self.looking_at = "result", index
            if isinstance(wanted, torch.Tensor):
                if not identical(got, wanted):  # which is quicker to tell than the tolerance is to find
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
                result: torch.Tensor = self._results(case, self._observe(case, self.host))[index]
            except Exception:
                return None
            return result if result.shape == wanted.shape else None

        return wrong & unexplained(self.subject, self.case, rerun, got, wanted, self._tolerance(wanted.dtype))


def _same_place(found: torch.device | None, device: torch.device) -> bool:
    """A backend with one device may give it no index."""
    return found == device or (found is not None and found.index is None and found.type == device.type)
