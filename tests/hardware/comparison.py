"""Where the fake's answers differ from a GPU's, and which of those differences are known."""

from __future__ import annotations

import dataclasses
import functools
import re
import sys
from pathlib import Path

from tests.hardware import outcomes

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FALSE_ALARM, MISS, DIFFERENCE = "false alarm", "miss", "difference"

_GAPS = Path(__file__).parent / "gaps.toml"
_OBJECTIONS = (outcomes.RAISES, outcomes.RACES, outcomes.HANGS, outcomes.CRASHES, outcomes.LOST, "waits")


@dataclasses.dataclass(frozen=True)
class Disagreement:
    id: str  # subject/probe/question
    gpu: str
    fake: str

    @property
    def kind(self) -> str:
        gpu, fake = _strictness(self.gpu), _strictness(self.fake)
        if gpu == fake:
            return DIFFERENCE
        return FALSE_ALARM if fake > gpu else MISS

    def __str__(self) -> str:
        return f"{self.kind}: {self.id}\n    gpu:  {self.gpu}\n    fake: {self.fake}"


@dataclasses.dataclass(frozen=True)
class Gap:
    pattern: str  # over ids, in which * stands for anything
    kind: str
    reason: str

    def covers(self, found: Disagreement) -> bool:
        expression = ".*".join(map(re.escape, self.pattern.split("*")))
        return found.kind == self.kind and re.fullmatch(expression, found.id) is not None


def _strictness(outcome: str) -> int:
    verdict = outcomes.verdict(outcome)
    if verdict.startswith("sometimes "):
        return 1
    return 2 if verdict in _OBJECTIONS else 0


def comparable(gpu: dict[str, str], fake: dict[str, str]) -> list[str]:
    """The questions that both answered. Another torch has other samples, and so other questions."""
    return [question for question in gpu if fake.get(question, outcomes.UNTRIED) != outcomes.UNTRIED]


def disagreements(subject: str, probe: str, gpu: dict[str, str], fake: dict[str, str]) -> list[Disagreement]:
    found = []
    for question in comparable(gpu, fake):
        theirs, ours = outcomes.verdict(gpu[question]), outcomes.verdict(fake[question])
        # The fake raises where a misplaced pointer would end the process.
        fatal = subject == "op_placement" and theirs in (outcomes.LOST, outcomes.CRASHES)
        if ours != (outcomes.RAISES if fatal else theirs):
            found.append(Disagreement(f"{subject}/{probe}/{question}", gpu[question], fake[question]))
    return found


@functools.cache
def known_gaps() -> list[Gap]:
    groups = tomllib.loads(_GAPS.read_text()).get("gap", [])
    return [Gap(pattern, group["kind"], group["reason"]) for group in groups for pattern in group["ids"]]


def gap_of(found: Disagreement) -> Gap | None:
    return next((gap for gap in known_gaps() if gap.covers(found)), None)
