"""Last words: what a process that hangs or crashes leaves for the one that oversees it.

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

limit = DEFAULT_LIMIT  # seconds for one test, or for one input of a test that tries many

_log: int | None = None  # None where nobody oversees this process, as under plain pytest
_notes: int | None = None
_restarted = 0.0


def report_to(log: int, notes: int | None = None) -> None:
    global _log, _notes
    _log, _notes = log, notes


def restart(seconds: float | None = None) -> None:
    """End this process, with its stacks in the log, unless it calls again within the limit."""
    global _restarted
    if _log is not None:
        _restarted = time.monotonic()
        faulthandler.dump_traceback_later(seconds or limit, exit=True, file=_log)


def allow(factor: float) -> None:
    """Give the current test a multiple of the limit, for work that is slow by nature."""
    restart(limit * factor)


def cancel() -> None:
    if _log is not None:
        faulthandler.cancel_dump_traceback_later()


@contextlib.contextmanager
def watching(seconds: float | None = None) -> Iterator[None]:
    restart(seconds)
    try:
        yield
    finally:
        cancel()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    cancel()
    try:
        yield
    finally:
        restart()


def note(describe: Callable[[], str]) -> None:
    """Record the input that is about to be tried, in case the process does not survive it."""
    if _notes is not None:
        os.pwrite(_notes, describe().encode(errors="replace") + b"\0", 0)
        if time.monotonic() - _restarted > limit / 20:  # not for each input, since it starts a thread
            restart()


def timed_out(log: str) -> float | None:
    """After how many seconds the process that wrote this log was ended, if it was."""
    if found := re.search(r"Timeout \((\d+):(\d+):([\d.]+)\)!$", log, re.MULTILINE):
        return int(found[1]) * 3600 + int(found[2]) * 60 + float(found[3])
    return None
