"""Having the last word, however a process ends. A function that saves returns whether all is well."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TextIO

from fakeaccel._registry import Changes, patch

_WHEN = "with a trace or a summary to write"


def flush(*streams: TextIO) -> None:
    for stream in streams:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it may be None, broken or closed
            stream.flush()


class Outlet:
    """A standard stream as the command got it, whatever the program does to its own."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor: int | None = None
        with contextlib.suppress(OSError):
            self._descriptor = os.dup(descriptor)

    def print(self, text: str) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError), open(self._descriptor, "wb", closefd=False) as stream:
                stream.write(f"{text}\n".encode(errors="backslashreplace"))


@patch("signal", "By default SIGTERM ends the process before a trace or a report is saved.", when=_WHEN)
def saved_at_sigterm(module: Any, change: Changes, save: Callable[[], object]) -> None:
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


@patch("os", "`os._exit` ends the process before a trace or a report is saved.", when=_WHEN)
def saved_at_os_exit(module: Any, change: Changes, save: Callable[[int], bool]) -> None:
    exit_now: Callable[[int], NoReturn] = module._exit

    def _exit(status: int) -> NoReturn:
        exit_now(status if save(status) else status or 1)

    change.replace(module, "_exit", _exit)


@patch("atexit", "Threads, children and exit handlers may find more after the last line.", when="in a run")
def saved_at_exit(module: Any, change: Changes, save: Callable[[], bool]) -> None:
    def handler() -> None:
        if children := sys.modules.get("multiprocessing.util"):
            children._exit_function()  # its own handler, which joins them, may come after this one
        if not save():
            _fail_at_exit()

    module.register(handler)
    change.note("an exit handler, and the exit status")


def _fail_at_exit() -> None:
    """Python lets no exit handler set the status, and `os._exit` would lose what open files have buffered.

    So C's `exit` is made to call `_exit(1)`, once the interpreter has finished.
    """
    if os.name != "posix":
        os._exit(1)
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
