"""A run as text: the progress bar, the failures by cause, and the scorecard."""

from __future__ import annotations

import collections
import re
import shutil
import textwrap
import time
from collections.abc import Iterator
from typing import TextIO

from harness._report.results import FAILURES, OUTCOMES, Result, Run, count

_MAX_CAUSES = 30
_MAX_REASONS = 8
_MAX_STACK = 14  # lines
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ProgressBar:
    """One line that rewrites itself, if the stream is a terminal."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream if stream.isatty() else None
        self._done = self._failed = 0
        self._drawn = 0.0
        self._draw("loading the device")

    def __call__(self, run: Run, result: Result | None) -> None:
        self._done += result is not None
        self._failed += result is not None and result.outcome in FAILURES
        total = len(run.results)
        if total and (time.monotonic() - self._drawn > 0.1 or self._done in (0, total)):
            bar = ("#" * (30 * self._done // total)).ljust(30, "-")
            now = result.suite if result else ""
            self._draw(f"[{bar}] {self._done}/{total} {self._done / total:.0%}  {self._failed} failed  {now}")

    def close(self) -> None:
        self._draw("")

    def _draw(self, line: str) -> None:
        self._drawn = time.monotonic()
        if self._stream:
            self._stream.write(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}")
            self._stream.flush()


def to_text(run: Run) -> str:
    sections = [
        _failures(run),
        _reasons(run, "known_gap", "Known gaps"),
        _reasons(run, "skipped", "Skipped"),
        _scorecard(run),
        _verdict(run),
    ]
    text = "\n\n".join(filter(None, map("\n".join, sections)))
    # A vendor's message may hold anything, such as an escape sequence.
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def _plural(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _failures(run: Run) -> Iterator[str]:
    groups = list(run.by_cause().items())
    if groups:
        yield "Failures, by likely cause"
    for number, (cause, results) in enumerate(groups[:_MAX_CAUSES], start=1):
        first = results[0]
        yield f"\n{number}. {cause} ({_plural(len(results), 'test')})"
        lines = [f"{first.id}: {first.message}"]
        if first.input:
            lines.append(
                f"{'smallest failing' if first.outcome == 'failed' else 'last'} input: {first.input}"
            )
        if first.outcome != "failed":
            lines += first.details.splitlines()[-_MAX_STACK:]
        lines.append(f"repeat: {first.repeat}")
        if others := [result.id for result in results[1:]]:
            lines.append(
                f"also: {', '.join(others[:3])}" + (f" and {len(others) - 3} more" if others[3:] else "")
            )
        yield textwrap.indent("\n".join(lines), "   ")
    if rest := groups[_MAX_CAUSES:]:
        yield f"\n... and {_plural(len(rest), 'more cause')}. --html and --json list them all."


def _reasons(run: Run, outcome: str, title: str) -> Iterator[str]:
    reasons = collections.Counter(result.reason for result in run.results if result.outcome == outcome)
    if reasons:
        yield title
    for reason, number in reasons.most_common(_MAX_REASONS):
        yield f"{number:7}  {textwrap.shorten(reason, 150)}"
    if rest := reasons.most_common()[_MAX_REASONS:]:
        yield f"{sum(number for _, number in rest):7}  for {_plural(len(rest), 'other reason')}"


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
