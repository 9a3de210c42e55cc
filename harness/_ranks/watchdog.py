"""Ending a process that hangs, with its stacks left in a log for its parent.

faulthandler needs no GIL, so it ends a process that is stuck in native code too.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import time
from collections.abc import Callable, Iterator

DEFAULT_LIMIT = 30.0
RANKS_FACTOR = 3  # ranks import and connect within their test
START_LIMIT = 900.0  # loading a device may build an extension


class Watchdog:
    """A deadline for this process. It does nothing before `report_to`, as under plain pytest."""

    def __init__(self) -> None:
        self.limit = DEFAULT_LIMIT  # seconds for one test, or for one input of a test that tries many
        self._log: int | None = None
        self._notes: int | None = None
        self._restarted = 0.0

    def report_to(self, log: int, notes: int | None = None) -> None:
        """Name the file descriptors for the stacks, and for the input being tried."""
        self._log, self._notes = log, notes

    def restart(self, seconds: float | None = None) -> None:
        """End this process, with its stacks in the log, unless it calls again within the limit."""
        if self._log is not None:
            self._restarted = time.monotonic()
            faulthandler.dump_traceback_later(seconds or self.limit, exit=True, file=self._log)

    def allow(self, factor: float) -> None:
        """Give the current test a multiple of the limit, for work that is slow by nature."""
        self.restart(self.limit * factor)

    def cancel(self) -> None:
        if self._log is not None:
            faulthandler.cancel_dump_traceback_later()

    @contextlib.contextmanager
    def watching(self, seconds: float | None = None) -> Iterator[None]:
        self.restart(seconds)
        try:
            yield
        finally:
            self.cancel()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        self.cancel()
        try:
            yield
        finally:
            self.restart()

    def note(self, describe: Callable[[], str]) -> None:
        """Record the input that is about to be tried, in case the process does not survive it."""
        if self._notes is not None:
            os.pwrite(self._notes, describe().encode(errors="replace") + b"\0", 0)
            # Not for each input, since a restart starts a thread.
            if time.monotonic() - self._restarted > self.limit / 20:
                self.restart()


watchdog = Watchdog()  # faulthandler has one timer for the whole process


def timed_out(log: str) -> float | None:
    """After how many seconds the process that wrote this log was ended, if it was."""
    if found := re.search(r"Timeout \((\d+):(\d+):([\d.]+)\)!$", log, re.MULTILINE):
        return int(found[1]) * 3600 + int(found[2]) * 60 + float(found[3])
    return None
