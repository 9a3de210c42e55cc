"""Which forms of an op's inputs pass. A form that fails is given up, and the others go on."""

from __future__ import annotations

from collections.abc import Mapping

from harness._errors import Mismatch
from harness._inputs.case import Case
from harness._vendor.form_names import PLAIN
from harness._vendor.gaps import Gap


class FailedCase(Mismatch):
    """What went wrong, with the input that showed it."""

    def __init__(self, symptom: str, detail: str, form: str, size: int, call: str) -> None:
        super().__init__(symptom, detail)
        self.args = symptom, detail, form, size, call
        self.form, self.size, self.call = form, size, call
        self.check: object = None  # the check that failed, which can be made again
        self.others: list[FailedCase] = []  # of other forms

    def __str__(self) -> str:
        lines = [super().__str__(), f"smallest failing input ({self.form}): {self.call}"]
        lines += [f"also fails ({other.form}): {str(other).splitlines()[0]}" for other in self.others]
        return "\n".join(lines)


def forms_of(case: Case) -> tuple[str, ...]:
    """The names of all that is awkward about a case. torch's own samples are not all plain."""
    form, _, out = case.form.partition("out ")
    names = [form.removesuffix(", ")] if form not in ("", PLAIN) else []
    if out and out != "contiguous":
        names.append(f"out_{out}" if out in ("empty", "input", "wider") else out)
    inputs = [operand for operand in case.operands if operand.guarded and operand.dense]
    if any(not operand.size for operand in inputs):
        names.append("zero_size")
    elif form in ("", PLAIN) and inputs:
        if not inputs[0].values.dim():
            names.append("zero_dim")
        elif not all(operand.values.is_contiguous() for operand in inputs):
            names.append("strided_sample")
    return tuple(dict.fromkeys(names)) or (PLAIN,)


class FormLog:
    """The outcomes of one test's cases, by the forms that each has."""

    def __init__(self, excused: Mapping[str, Gap]) -> None:
        self.excused = excused
        self.passed: set[str] = set()
        self.skipped: set[str] = set()
        self.failures: dict[tuple[str, ...], FailedCase] = {}  # from the smallest input up

    def outcomes(self) -> dict[str, str]:
        found = dict.fromkeys(self.skipped, "skipped") | dict.fromkeys(self.passed, "passed")
        for forms in self.failures:
            if excused := [form for form in forms if form in self.excused]:
                found |= dict.fromkeys(excused, "known_gap")
            else:  # of a case's two forms, one that passes elsewhere is not to blame
                found |= dict.fromkeys([form for form in forms if form not in self.passed] or forms, "failed")
        return dict(sorted(found.items(), key=lambda item: (item[0] != PLAIN, item[0])))

    def main_failure(self) -> FailedCase | None:
        """The failure to show: the smallest that is not excused, with the symptom of a plain input if one fails."""
        if not self.failures:
            return None
        plain = self.failures.get((PLAIN,))

        def rank(forms: tuple[str, ...]) -> tuple[bool, bool]:
            return self._gap(forms) is not None, plain is not None and self.failures[
                forms
            ].symptom != plain.symptom

        forms = min(self.failures, key=rank)
        failure = self.failures[forms]
        failure.others = [other for other in self.failures.values() if other is not failure]
        if gap := self._gap(forms):
            failure.excuse = gap.reason
        return failure

    def _gap(self, forms: tuple[str, ...]) -> Gap | None:
        return next((self.excused[form] for form in forms if form in self.excused), None)
