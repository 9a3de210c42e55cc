"""What broke and what was mended between two runs."""

from __future__ import annotations

import dataclasses

from harness._report.results import FAILURES, Result, Run
from harness._report.terminal import plural, printable


@dataclasses.dataclass
class Changes:
    """A line for each test."""

    broke: list[str] = dataclasses.field(default_factory=list)
    mended: list[str] = dataclasses.field(default_factory=list)
    untested: list[str] = dataclasses.field(default_factory=list)
    still_failing: int = 0


def between(old: Run, new: Run) -> Changes:
    changes, before = Changes(), {result.id: result for result in old.results}
    for result in new.results:
        earlier = before.pop(result.id, None) or Result(result.id, outcome="absent")
        was, now = _works(earlier), _works(result)
        line = f"{result.id}: {_words(earlier)} -> {_words(result)}"
        if now is None:
            changes.untested += [f"{line} ({result.reason})"] * (was is not None)
        elif now:
            changes.mended += [line] * (was is False)
        elif was or (was is None and result.outcome in FAILURES):
            changes.broke.append("\n    ".join(filter(None, [line, result.message, result.repeat])))
        elif was is False:
            changes.still_failing += 1
            if forms := _forms_turned(earlier, result):
                changes.broke.append(f"{result.id}: now also on the forms {forms}")
            if forms := _forms_turned(result, earlier):
                changes.mended.append(f"{result.id}: only on the forms {forms}")
    changes.untested += [
        f"{result.id}: {_words(result)} -> absent" for result in before.values() if _works(result) is not None
    ]
    return changes


def to_text(changes: Changes) -> str:
    sections = {"Broke": changes.broke, "Mended": changes.mended, "No longer tested": changes.untested}
    blocks = [
        "\n  ".join([f"{title} ({plural(len(lines), 'test')})", *lines])
        for title, lines in sections.items()
        if lines
    ]
    summary = (
        f"{'FAILED' if changes.broke else 'OK'}: {len(changes.broke)} broke, {len(changes.mended)} mended, "
        f"{changes.still_failing} still failing, {len(changes.untested)} no longer tested"
    )
    return printable("\n\n".join([*blocks, summary]))


def _works(result: Result) -> bool | None:
    """Whether the device passed, whatever was declared of it. None if the test did not run."""
    if result.outcome == "passed" or result.closes_gap:
        return True
    return False if result.outcome in (*FAILURES, "known_gap") else None


def _words(result: Result) -> str:
    return "passed, against its known gap" if result.closes_gap else result.outcome.replace("_", " ")


def _forms_turned(good: Result, bad: Result) -> str:
    failing = [form for form, outcome in bad.forms.items() if outcome in ("failed", "known_gap")]
    return ", ".join(form for form in failing if good.forms.get(form) == "passed")
