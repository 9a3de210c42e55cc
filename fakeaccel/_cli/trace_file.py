"""`--trace`: a file that is written however the program ends."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

import fakeaccel
from fakeaccel._cli.errors import CommandError
from fakeaccel._files import why_unwritable
from fakeaccel._reports.endings import Outlet, flush, saved_at_os_exit, saved_at_sigterm


def check_path(given: str, target: str) -> str:
    """The absolute path, refused now rather than after a long run if it cannot be written."""
    path = os.path.abspath(given)
    if given.endswith(".py") or os.path.realpath(path) == os.path.realpath(target):
        raise CommandError(f"--trace would overwrite the script {given!r}: give a name such as trace.json")
    if reason := why_unwritable(given):
        raise CommandError(f"cannot write the trace to {given!r}: {reason}")
    return path


def run_traced(start: Callable[[], object], path: str) -> None:
    process, stdout, stderr = os.getpid(), Outlet(1), Outlet(2)

    def save() -> bool:
        if os.getpid() != process:  # a child that the program forks ends through here too
            return True
        try:
            trace.save(path)
        except OSError as error:  # it must not take the place of the program's own exception
            stderr.print(f"fakeaccel: cannot write the trace: {error}")
            return False
        finally:
            stdout.print(trace.summary())
        return True

    with fakeaccel.trace() as trace, saved_at_sigterm.apply(save), saved_at_os_exit.apply(lambda _: save()):
        try:
            start()
        finally:
            flush(sys.stdout)
            saved = save()
    if not saved:
        sys.exit(1)
