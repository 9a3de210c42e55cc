"""The known gaps that would make a run pass."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit

from harness._report.results import FAILURES, Run
from harness._vendor import gaps


def to_gaps(run: Run, path: Path | None = None) -> str:
    """The text for the file at `path`. What it holds already keeps its comments and its order."""
    reasons, narrowed = _reasons(run)
    if path is None or not path.is_file():
        return gaps.render(reasons)
    gaps.read(path)  # it may have been edited during the run
    text = gaps.decode(path)
    edited = _edited(text.replace("\r\n", "\n"), reasons, narrowed)
    return edited.replace("\n", "\r\n") if "\r\n" in text else edited


def _reasons(run: Run) -> tuple[dict[str, str], dict[str, str]]:
    """The reason for each pattern, and for each id that takes a wider pattern's place, that pattern."""
    covered = run.gaps_elsewhere | {r.id: [r.gap, r.gap_reason] for r in run.results if r.gap}
    closed = {result.id for result in run.results if result.closes_gap}
    disproved = {covered[test_id][0] for test_id in closed & covered.keys()}
    disproved |= {pattern for pattern in run.gaps if any(map(gaps.matcher(pattern), closed))}

    reasons = {pattern: reason for pattern, reason in run.gaps.items() if pattern not in disproved}
    narrowed = {}
    for test_id, (pattern, reason) in covered.items():
        if pattern not in disproved:
            reasons[pattern] = reason
        elif test_id not in closed:
            reasons[test_id], narrowed[test_id] = reason, pattern
    for result in run.results:
        if result.outcome in FAILURES and result.id not in closed and result.id not in covered:
            reasons[result.id] = result.cause.strip() or result.outcome
    return reasons, narrowed


def _edited(text: str, reasons: Mapping[str, str], narrowed: Mapping[str, str]) -> str:
    document = tomlkit.parse(text if text.endswith("\n") or not text else f"{text}\n")
    if "gaps" not in document:
        return _edited(_with_table(document), reasons, narrowed)
    table: Any = document["gaps"]
    comments = {pattern: table[pattern].trivia.comment for pattern in table}
    # Our own quoting, since tomlkit's has escapes that TOML 1.0 lacks.
    added: Any = tomlkit.parse(gaps.render({key: reasons[key] for key in reasons.keys() - comments.keys()}))
    for key, reason in added["gaps"].value.body:
        if comment := comments.get(narrowed.get(key.key, "")):
            reason.comment(comment)
        table[key] = reason
    for pattern in comments.keys() - reasons.keys():
        del table[pattern]
    return tomlkit.dumps(document)


def _with_table(document: tomlkit.TOMLDocument) -> str:
    empty = gaps.render({})
    return tomlkit.dumps(document) + (empty.partition("\n")[2] if "format" in document else empty)
