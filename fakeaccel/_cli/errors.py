"""How the command words a failure: its own as one message, a program's as Python would."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from fakeaccel._errors import FakeAccelError, UsageError
from fakeaccel._registry import Changes, patch
from fakeaccel._tracebacks import entries_of, family_of, keep, path_of

_LAUNCHERS = [os.path.join(os.path.dirname(__file__), name) for name in ("run.py", "programs.py")]
_OURS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen runpy>")


class CommandError(Exception):
    """The command cannot start. Its message is all that the user sees."""


@contextlib.contextmanager
def installing() -> Iterator[None]:
    """Turn whatever stops torch from loading, or the device from being installed, into one message."""
    try:
        yield
    except Exception as error:
        # torch wraps whatever a `torch.backends` entry point raises, ours included.
        for candidate in (error, error.__cause__):
            if isinstance(candidate, FakeAccelError):
                raise CommandError(candidate) from None
        cause = f" The cause: {error.__cause__!r}" if error.__cause__ else ""
        raise CommandError(f"cannot install the device: {type(error).__name__}: {error}{cause}") from None


@contextlib.contextmanager
def reported_as_the_programs() -> Iterator[None]:
    """Let an exception end the interpreter as it would anyway, but be shown without our frames."""
    try:
        yield
    except (SystemExit, CommandError):
        raise
    except BaseException:
        programs_tracebacks.apply()
        raise


@patch("sys", "Our frames would bury the program's own.", when="as `fakeaccel run` ends in an exception")
def programs_tracebacks(module: Any, change: Changes) -> None:
    programs_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        drop_our_frames(error)
        if isinstance(error, UsageError):
            print(_one_message(error), file=sys.stderr)
        else:
            programs_hook(kind, error, error.__traceback__)

    change.replace(module, "excepthook", hook)


def drop_our_frames(error: BaseException) -> None:
    for each in family_of(error):
        entries = entries_of(each)
        launcher = [at for at, entry in enumerate(entries) if path_of(entry) in _LAUNCHERS]
        keep(each, filter(_is_the_programs, entries[max(launcher, default=0) :]))


def _is_the_programs(entry: TracebackType) -> bool:
    return not path_of(entry).startswith(_OURS) and entry.tb_frame.f_globals.get("__name__") != "runpy"


def _one_message(error: UsageError) -> str:
    """The message, followed by those of the user's lines that it does not name, innermost first."""
    from fakeaccel._bridge.sites import is_user_file

    lines = [f"fakeaccel: {error}"]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        place = f"{os.path.basename(frame.filename)}:{frame.lineno}  {frame.line}"
        if is_user_file[frame.filename] and place not in lines[0]:
            lines.append(f"  at {place}")
    return "\n".join([*lines, *getattr(error, "__notes__", ())])
