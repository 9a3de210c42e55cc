"""What came of a run."""

from __future__ import annotations

import collections
import dataclasses
import json
from collections.abc import Iterable
from typing import NamedTuple

from harness._errors import GAP_CLOSED

OUTCOMES = ("passed", "failed", "crashed", "timed_out", "known_gap", "skipped", "not_run")
FAILURES = ("failed", "crashed", "timed_out")

SUPPORT = ("missing", "fallback", "composite", "native", "untried")

FORMAT = 1
_MANY = 8  # kernels that fail alike are unlikely to be as many separate bugs


class OpSupport(NamedTuple):
    """How a device provides one of torch's ops."""

    op: str
    support: str
    models: str  # the common ones that use it
    note: str = ""


@dataclasses.dataclass(slots=True)
class Result:
    id: str
    op: str = ""
    dtype: str = ""
    gap: str = ""  # the pattern of the known gap that it falls under
    gap_reason: str = ""
    outcome: str = "not_run"
    seconds: float = 0.0
    reason: str = ""  # why it was skipped, was not run, or is a known gap
    message: str = ""  # what went wrong, in one line
    cause: str = ""
    input: str = ""  # the smallest that failed
    form: str = ""  # what was awkward about that input
    size: int = 0  # and its number of elements
    forms: dict[str, str] = dataclasses.field(default_factory=dict)  # the outcome of each
    details: str = ""
    repeat: str = ""

    @property
    def suite(self) -> str:
        return self.id.partition("/")[0]

    @property
    def closes_gap(self) -> bool:
        """Whether it counts as failed only because a known gap has passed."""
        return self.outcome == "failed" and self.message.startswith(GAP_CLOSED)

    def as_json(self) -> dict[str, object]:
        fields = {name: getattr(self, name) for name in self.__slots__ if not name.startswith("gap")}
        return {"id": self.id, "suite": self.suite} | {name: value for name, value in fields.items() if value}


@dataclasses.dataclass
class Run:
    about: dict[str, str]  # the target, the device, the level, the versions
    results: list[Result]
    seconds: float = 0.0
    stopped: str = ""  # why it ended early
    gaps_elsewhere: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # by id: pattern, reason
    gaps: dict[str, str] = dataclasses.field(default_factory=dict)  # by pattern, if it matches any test
    gaps_are_known: bool = False  # whether a worker got as far as reading them
    coverage: list[OpSupport] = dataclasses.field(default_factory=list)

    @property
    def succeeded(self) -> bool:
        unexpected = any(result.outcome in (*FAILURES, "not_run") for result in self.results)
        return bool(self.results) and not unexpected and not self.stopped

    def by_suite(self) -> dict[str, list[Result]]:
        suites = collections.defaultdict(list)
        for result in self.results:
            suites[result.suite].append(result)
        return suites

    def by_cause(self) -> dict[str, list[Result]]:
        """The failures. The largest group comes first, and in each the one with the smallest input."""
        groups = collections.defaultdict(list)
        for result in sorted(self.results, key=lambda result: (not result.input, result.size)):
            if result.outcome in FAILURES:
                groups[result.cause].append(result)
        return dict(sorted(groups.items(), key=lambda group: -len(group[1])))

    def merge_causes(self) -> None:
        """Where many kernels fail on one form of input, the likely cause is code that they share."""
        alike = collections.defaultdict(list)
        for result in self.results:
            if (
                result.outcome == "failed"
                and result.form not in ("", "plain")
                and result.forms.get("plain") != "failed"
                and not result.cause.startswith("copy:")
            ):
                alike[result.form.rpartition(", ")[2], result.message.partition(":")[0]].append(result)
        for (form, symptom), results in alike.items():
            if len({result.cause for result in results}) >= _MANY:
                for result in results:
                    result.cause = f"code that many kernels share: {symptom} on the form '{form}'"

    def as_json(self) -> dict[str, object]:
        return {
            "format": FORMAT,
            **self.about,
            "seconds": round(self.seconds, 1),
            "stopped": self.stopped or None,
            "counts": count(self.results),
            "causes": [
                {"cause": cause, "ids": [r.id for r in group]} for cause, group in self.by_cause().items()
            ],
            "results": [result.as_json() for result in self.results],
            **({"coverage": [row._asdict() for row in self.coverage]} if self.coverage else {}),
        }


def count(results: Iterable[Result]) -> dict[str, int]:
    found = collections.Counter(result.outcome for result in results)
    return {outcome: found[outcome] for outcome in OUTCOMES}


def to_json(run: Run) -> str:
    return json.dumps(run.as_json(), indent=1) + "\n"
