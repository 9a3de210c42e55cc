"""How the checks' messages speak of activities."""

from __future__ import annotations

from fakeaccel._bridge.sites import Site, describe
from fakeaccel._errors import StreamRaceError
from fakeaccel._machine.activity import Activity, Kind

_COPIES = {"h2d": "a copy to the device", "d2h": "a copy to the host", "d2d": "a copy"}


def name_of(activity: Activity[object]) -> str:
    return _COPIES[activity.name] if activity.kind is Kind.COPY else f"`{activity.name}`"


def noun(writes: bool) -> str:
    return "write" if writes else "read"


def gerund(writes: bool) -> str:
    return "writing" if writes else "reading"


def race(headline: str, lines: list[tuple[str, Site]], mend: str) -> StreamRaceError:
    """A race's error: what happened, the user's lines in the order that they ran, and how to mend it."""
    width = max(len(label) for label, _ in lines) + 1
    table = "".join(f"  {label + ':':<{width}} {describe(site)}\n" for label, site in lines)
    return StreamRaceError(f"{headline}.\n{table}{mend}")
