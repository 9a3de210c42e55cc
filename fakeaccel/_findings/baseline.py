"""A baseline: the findings that a project knows of. An entry has no line number, so lines may move."""

from __future__ import annotations

import collections
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from fakeaccel._findings.record import Finding
from fakeaccel._settings import SettingsError

FORMAT = 1


class Entry(NamedTuple):
    file: str
    function: str
    kind: str
    source: str

    def __str__(self) -> str:
        return f"{self.file}: {self.kind} in {self.function}: {self.source}"


class Comparison(NamedTuple):
    new: list[Finding]
    known: list[Finding]
    stale: list[Entry]  # those that no finding matches


def entry_of(finding: Finding) -> Entry:
    return Entry(finding.file, finding.function, finding.kind, finding.source)


def dumps(findings: Sequence[Finding]) -> str:
    entries = [each._asdict() for each in sorted(map(entry_of, findings))]
    return json.dumps({"format": FORMAT, "baseline": entries}, indent=2) + "\n"


def read(path: str) -> list[Entry]:
    try:
        document = json.loads(Path(path).read_bytes())
    except FileNotFoundError:
        raise SettingsError(f"there is no baseline {path!r}: write one first") from None
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"cannot read the baseline {path!r}: {error}") from None
    if not isinstance(document, dict) or not isinstance(entries := document.get("baseline"), list):
        raise SettingsError(f"{path!r} is not a baseline: it has no list named 'baseline'")
    if (version := document.get("format")) != FORMAT:
        raise SettingsError(f"the baseline {path!r} has format {version!r}, and this release reads {FORMAT}")
    for position, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in Entry._fields):
            raise SettingsError(
                f"entry {position} of the baseline {path!r} needs text for each of {', '.join(Entry._fields)}"
            )
    return [Entry(*(entry[key] for key in Entry._fields)) for entry in entries]


def compare(findings: Sequence[Finding], entries: Sequence[Entry]) -> Comparison:
    """An entry stands for one line, so a copy of a known line is new."""
    new, known, stale = list(findings), [], list(entries)
    keys: tuple[Callable[[Entry], object], ...] = (lambda entry: (_text(entry), entry.function), _text)
    for key in keys:  # the second finds lines whose function was renamed
        unmatched = collections.defaultdict(list)
        for entry in stale:
            unmatched[key(entry)].append(entry)
        candidates, new = new, []
        for finding in candidates:
            if matches := unmatched[key(entry_of(finding))]:
                matches.pop()
                known.append(finding)
            else:
                new.append(finding)
        stale = [entry for each in unmatched.values() for entry in each]
    return Comparison(new, known, sorted(stale))


def _text(entry: Entry) -> tuple[str, str, str]:
    """What a formatter leaves as it is."""
    return entry.kind, entry.file, "".join(entry.source.split()).replace("'", '"')
