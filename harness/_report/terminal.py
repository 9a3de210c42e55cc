"""A run as text: the failures by cause, the forms of inputs, and the scorecard."""

from __future__ import annotations

import collections
import re
import textwrap
from collections.abc import Iterator

from harness._errors import MAX_LINE, clip
from harness._report.results import OUTCOMES, Run, count

_MAX_CAUSES = 30
_MAX_REASONS = 8
_MAX_STACK = 14  # lines
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def to_text(run: Run) -> str:
    sections = [
        _failures(run),
        _reasons(run, "known_gap", "Known gaps"),
        _reasons(run, "skipped", "Skipped"),
        _forms(run),
        _scorecard(run),
        _verdict(run),
    ]
    return printable("\n\n".join(filter(None, map("\n".join, sections))))


def printable(text: str) -> str:
    """A vendor's message may hold anything, such as an escape sequence."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def plural(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _failures(run: Run) -> Iterator[str]:
    groups = list(run.by_cause().items())
    if groups:
        yield "Failures, by likely cause"
    for number, (cause, results) in enumerate(groups[:_MAX_CAUSES], start=1):
        first = results[0]
        yield f"\n{number}. {clip(cause, MAX_LINE)} ({plural(len(results), 'test')})"
        lines = [f"{first.id}: {first.message}"]
        if first.input:
            lines.append(
                f"{'smallest failing' if first.outcome == 'failed' else 'last'} input: {first.input}"
            )
        for outcome, title in (("failed", "forms that fail"), ("passed", "forms that pass")):
            if len(first.forms) > 1 and (
                forms := [f for f, found in first.forms.items() if found == outcome]
            ):
                lines.append(f"{title}: {', '.join(forms)}")
        if first.outcome != "failed":
            lines += [clip(line, MAX_LINE) for line in first.details.splitlines()[-_MAX_STACK:]]
        lines.append(f"repeat: {first.repeat}")
        if others := [result.id for result in results[1:]]:
            lines.append(
                f"also: {', '.join(others[:3])}" + (f" and {len(others) - 3} more" if others[3:] else "")
            )
        yield textwrap.indent("\n".join(lines), "   ")
    if rest := groups[_MAX_CAUSES:]:
        yield f"\n... and {plural(len(rest), 'more cause')}. --html and --json list them all."


def _reasons(run: Run, outcome: str, title: str) -> Iterator[str]:
    reasons = collections.Counter(result.reason for result in run.results if result.outcome == outcome)
    if reasons:
        yield title
    for reason, number in reasons.most_common(_MAX_REASONS):
        yield f"{number:7}  {textwrap.shorten(reason, 150)}"
    if rest := reasons.most_common()[_MAX_REASONS:]:
        yield f"{sum(number for _, number in rest):7}  for {plural(len(rest), 'other reason')}"


def _forms(run: Run) -> Iterator[str]:
    """How many tests each form passed in, unless every one passed wherever it was tried."""
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for result in run.results:
        for form, outcome in result.forms.items():
            counts[form][outcome] += 1
    if len(counts) < 2 or not any(each["failed"] or each["known_gap"] for each in counts.values()):
        return
    columns, width = ("passed", "failed", "known_gap", "skipped"), max(map(len, counts))
    yield "form".ljust(width) + "".join(f"  {outcome}" for outcome in columns)
    for form, found in sorted(counts.items(), key=lambda item: (-item[1]["failed"], item[0])):
        yield form.ljust(width) + "".join(f"{found[each] or '.':>{len(each) + 2}}" for each in columns)


def _scorecard(run: Run) -> Iterator[str]:
    if not run.results:
        return
    rows = {suite: count(results) for suite, results in run.by_suite().items()}
    rows["total"] = count(run.results)
    width = max(map(len, rows))
    yield "suite".ljust(width) + "".join(f"  {outcome}" for outcome in OUTCOMES)
    for name, counts in rows.items():
        yield name.ljust(width) + "".join(f"{counts[each] or '.':>{len(each) + 2}}" for each in OUTCOMES)


def _verdict(run: Run) -> Iterator[str]:
    if run.stopped:
        yield f"Stopped early: {run.stopped}."
    elif not run.results:
        yield "No test was collected, which is a failure."
    if run.results:
        about = run.about
        totals = ", ".join(
            f"{n} {outcome.replace('_', ' ')}" for outcome, n in count(run.results).items() if n
        )
        yield (
            f"{'OK' if run.succeeded else 'FAILED'}: {totals} in {run.seconds:.0f} s "
            f"({about.get('device_name', about['device'])}, {about['level']} level, torch {about['torch']})"
        )
