"""How the checks' messages speak of activities."""

from __future__ import annotations

from typing import NamedTuple

from fakeaccel._bridge.sites import Site
from fakeaccel._machine.activity import Activity, Kind

_COPIES = {"h2d": "a copy to the device", "d2h": "a copy to the host", "d2d": "a copy"}


def name_of(activity: Activity[object]) -> str:
    return _COPIES[activity.name] if activity.kind is Kind.COPY else f"`{activity.name}`"


def noun(writes: bool) -> str:
    return "write" if writes else "read"


def gerund(writes: bool) -> str:
    return "writing" if writes else "reading"


class Race(NamedTuple):
    """One that has been seen. It is reported outside any lock, as going on may mean waiting for a rank."""

    headline: str
    lines: list[tuple[str, Site]]  # the user's, in the order that they ran
    mend: str
    earlier: Activity[object]
