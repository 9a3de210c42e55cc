"""What the checks let torch's own code do, because no user could mend it."""

from __future__ import annotations

import enum
import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Exemption(enum.Flag):
    NONE = 0
    FLOAT64 = enum.auto()  # widening to it, whatever the profile lacks
    DOWNLOADS = enum.auto()  # using one without waiting for it


class _Current(threading.local):
    exemptions = Exemption.NONE


_current = _Current()


def is_exempt(exemption: Exemption) -> bool:
    return exemption in _current.exemptions


def exempting(exemptions: Exemption, function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`function`, with these exemptions in force on its thread while it runs."""

    @functools.wraps(function)
    def exempt(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        outer = _current.exemptions
        _current.exemptions = outer | exemptions
        try:
            return function(*args, **kwargs)
        finally:
            _current.exemptions = outer

    return exempt
