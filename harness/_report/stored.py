"""Reading a JSON report back."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from harness._errors import HarnessError
from harness._report.results import FORMAT, OUTCOMES, OpSupport, Result, Run

_ABOUT = ("target", "level", "device", "device_name", "torch", "shard")
_BLANK = dataclasses.asdict(Result(""))


def read(path: Path) -> Run:
    """The run that a report of any release holds. Fields that this release does not know are left out."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise HarnessError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise HarnessError(f"{path} is not a report of the harness: it is not valid JSON ({error})") from None
    if not (isinstance(document, dict) and {"format", "target", "level", "results"} <= document.keys()):
        raise HarnessError(f"{path} is not a report of the harness: `run --json` writes one")
    if document["format"] != FORMAT:
        raise HarnessError(f"{path} has format {document['format']!r}, and only {FORMAT} can be read")
    try:
        return _run(document)
    except (TypeError, ValueError) as error:
        raise HarnessError(f"{path} is not a report of the harness: {error}") from None


def require_alike(path: Path, run: Run, target: str, level: str, other: object) -> None:
    """Refuse a report whose results are not of the same tests as those of `other`."""
    if os.path.normpath(run.about["target"]) != os.path.normpath(target):
        raise HarnessError(f"{path} is of the target {run.about['target']}, and {other} of {target}")
    if run.about["level"] != level:
        raise HarnessError(
            f"{path} is of the {run.about['level']} level, and {other} of the {level} level: "
            "both need the same --level"
        )


def _run(document: dict[str, Any]) -> Run:
    results = [_result(each) for each in _typed(document, "results", [])]
    if len({result.id for result in results}) < len(results):
        raise ValueError("it has two results of one test")
    return Run(
        {key: _typed(document, key, "") for key in _ABOUT if key in document or key in ("device", "torch")},
        results,
        _typed(document, "seconds", 0.0),
        _typed(document, "stopped", ""),
        coverage=[
            OpSupport(*(_typed(row, name, "") for name in OpSupport._fields))
            for row in _typed(document, "coverage", [])
        ],
    )


def _result(fields: Any) -> Result:
    result = Result(**{name: _typed(fields, name, blank) for name, blank in _BLANK.items()})
    if not result.id or fields.get("outcome") not in OUTCOMES:
        raise ValueError(f"the result {result.id!r} lacks an id or an outcome")
    if not all(outcome in OUTCOMES for outcome in result.forms.values()):
        raise ValueError(f"a form of {result.id} lacks an outcome")
    result.forms = dict(result.forms)
    return result


def _typed(fields: object, name: str, blank: object) -> Any:
    """A field, which must be of the type of `blank`. That takes its place if it is absent."""
    if not isinstance(fields, dict):
        raise TypeError(f"it has {fields!r:.40} in place of an object")
    if (value := fields.get(name)) is None:
        return blank
    if not isinstance(value, (int, float) if isinstance(blank, float) else type(blank)):
        raise TypeError(f"its {name!r} is {value!r:.40}")
    return value
