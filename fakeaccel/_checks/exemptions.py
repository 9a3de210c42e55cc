"""What the checks let torch's own code do, because no user could mend it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

from fakeaccel._findings.policy import policy

_P = ParamSpec("_P")
_R = TypeVar("_R")

# By kind: widening to float64, whatever the profile lacks, and using a download without waiting for it.
FLOAT64, DOWNLOADS = "unsupported", "race"


class _Current(threading.local):
    notes: Mapping[str, str] = {}


_current = _Current()


def is_exempt(exemption: str) -> bool:
    """Ask only when it would be used: the summary of a run then has its note."""
    if note := _current.notes.get(exemption):
        policy.record("note", note, lambda: note)
    return note is not None


def exempting(notes: Mapping[str, str], function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`function`, with the exemptions that have these notes in force on its thread while it runs."""

    @functools.wraps(function)
    def exempt(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        outer = _current.notes
        _current.notes = {**outer, **notes}
        try:
            return function(*args, **kwargs)
        finally:
            _current.notes = outer

    return exempt
