"""`--trace`: a file that is written however the program ends."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import fakeaccel
from fakeaccel._cli.errors import CommandError
from fakeaccel._files import is_replaceable
from fakeaccel._registry import Changes, patch

_WHEN = "with --trace"


def check_path(given: str, target: str) -> str:
    """The absolute path, refused now rather than after a long run if it cannot be written."""
    path = os.path.abspath(given)
    if given.endswith(".py") or os.path.realpath(path) == os.path.realpath(target):
        raise CommandError(f"--trace would overwrite the script {given!r}: give a name such as trace.json")
    needed = [path] if os.path.exists(path) else []
    if is_replaceable(path):
        needed.append(os.path.dirname(os.path.realpath(path)))
    if os.path.isdir(path):
        reason = "it is a directory"
    elif not all(map(os.path.exists, needed)) or not os.path.isdir(os.path.dirname(path)):
        reason = "its directory does not exist"
    elif not all(os.access(each, os.W_OK) for each in needed):
        reason = "permission denied"
    else:
        return path
    raise CommandError(f"cannot write the trace to {given!r}: {reason}")


def run_traced(start: Callable[[], object], path: str) -> None:
    process, stdout, stderr = os.getpid(), _Outlet(1), _Outlet(2)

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

    with fakeaccel.trace() as trace, trace_at_sigterm.apply(save), trace_at_os_exit.apply(save):
        try:
            start()
        finally:
            with contextlib.suppress(AttributeError, OSError, ValueError):  # it may be None, broken or closed
                sys.stdout.flush()
            saved = save()
    if not saved:
        sys.exit(1)


class _Outlet:
    """A standard stream as the command got it, whatever the program does to its own."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor: int | None = None
        with contextlib.suppress(OSError):
            self._descriptor = os.dup(descriptor)

    def print(self, text: str) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError), open(self._descriptor, "wb", closefd=False) as stream:
                stream.write(f"{text}\n".encode(errors="backslashreplace"))


@patch("signal", "By default SIGTERM ends the process before the trace is saved.", when=_WHEN)
def trace_at_sigterm(module: Any, change: Changes, save: Callable[[], object]) -> None:
    """Our handler is in force wherever the program sees SIG_DFL."""
    set_handler, get_handler = module.signal, module.getsignal

    def save_and_end(number: int, frame: object) -> None:
        save()
        set_handler(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)

    def shown(handler: Any) -> Any:
        return signal.SIG_DFL if handler is save_and_end else handler

    def set_or_keep_ours(signalnum: int, handler: Any) -> Any:
        if signalnum == signal.SIGTERM and handler == signal.SIG_DFL:
            handler = save_and_end
        return shown(set_handler(signalnum, handler))

    def withdraw() -> None:
        if get_handler(signal.SIGTERM) is save_and_end:
            set_handler(signal.SIGTERM, signal.SIG_DFL)

    if get_handler(signal.SIGTERM) == signal.SIG_DFL:
        set_handler(signal.SIGTERM, save_and_end)
    change.on_undo(withdraw)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=withdraw)
    change.replace(module, "signal", set_or_keep_ours)
    change.replace(module, "getsignal", lambda signalnum: shown(get_handler(signalnum)))
    change.note("the handler of SIGTERM")


@patch("os", "`os._exit` ends the process before the trace is saved.", when=_WHEN)
def trace_at_os_exit(module: Any, change: Changes, save: Callable[[], bool]) -> None:
    exit_now: Callable[[int], NoReturn] = module._exit

    def _exit(status: int) -> NoReturn:
        exit_now(status if save() else status or 1)

    change.replace(module, "_exit", _exit)
