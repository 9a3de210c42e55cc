"""Telling the user that something needs a process for each rank."""

from __future__ import annotations

from fakeaccel._bridge.sites import describe, user_site
from fakeaccel._errors import UnsupportedError, UsageError
from fakeaccel._ranks.scheduler import Rank


class SharedProcessError(UnsupportedError, UsageError):
    """The ranks of one process cannot do what was asked."""


class RealCommand:
    """The command that runs a job as real processes. Only that of a script is known."""

    line = ""


def refusal(rank: Rank | None, reason: str, other_ways: str = "") -> SharedProcessError:
    lines = [f"{reason}."]
    if site := user_site():
        lines.append(f"  at {describe(site)}")
    advice = f"{other_ways}, or run" if other_ways else "Run"
    command = rank.job.parts[RealCommand].line if rank else ""
    lines.append(f"{advice} real processes with torchrun" + (f":\n  {command}" if command else "."))
    return SharedProcessError("\n".join(lines))
