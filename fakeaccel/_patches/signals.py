"""Letting a signal handler's exception, such as Ctrl-C's, out only where it cannot abort the process.

C++ looks up the Python guard from code that cannot take an exception, and that lookup runs signal
handlers. So a handler runs at once, but what it raises is held back until the main thread is seen
to be in Python code, or stuck in one call.
"""

from __future__ import annotations

import _thread
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from fakeaccel._bridge.guard import guard
from fakeaccel._bridge.sites import is_user_file
from fakeaccel._machine.state import machine
from fakeaccel._ops.library import hide_from_dynamo
from fakeaccel._registry import patch

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_KERNEL_CODE = (__file__, *(os.path.join(_PACKAGE, name, "") for name in ("_bridge", "_machine", "_ops")))
_CLEANUPS = ("__enter__", "__exit__", "__del__")
_NUDGE = getattr(signal, "SIGURG", None)  # ignored by default, so a late one is harmless
_NUDGE_SECONDS = 0.02
_PATIENCE = 10  # nudges for which to wait for the user's own code, rather than raise in torch's

_set_handler, _get_handler = signal.signal, signal.getsignal


class _Held:
    """An exception on its way to the main thread."""

    current: _Held | None = None

    def __init__(self, error: BaseException) -> None:
        self.error = error
        self.nudges = 0
        self.guard_calls = guard.calls

    def start(self) -> None:
        _Held.current = self
        if _NUDGE and _get_handler(_NUDGE) in (signal.SIG_DFL, signal.SIG_IGN, _on_nudge):
            _set_handler(_NUDGE, _on_nudge)
            _thread.start_new_thread(self.nudge, (threading.get_ident(),))
        sys.setprofile(_on_event)

    def nudge(self, main_thread: int) -> None:
        while _Held.current is self:
            time.sleep(_NUDGE_SECONDS)
            if _Held.current is self and _NUDGE:
                signal.pthread_kill(main_thread, _NUDGE)

    def release(self) -> BaseException:
        _Held.current = None
        sys.setprofile(None)
        return self.error.with_traceback(None)


def _is_within(frame: FrameType | None, functions: tuple[str, ...] = ()) -> bool:
    """Whether a kernel of ours, or one of `functions`, is on the stack."""
    while frame is not None:
        if frame.f_code.co_filename.startswith(_KERNEL_CODE) or frame.f_code.co_name in functions:
            return True
        frame = frame.f_back
    return False


def _on_event(frame: FrameType, event: str, arg: object) -> None:
    if (held := _Held.current) is None:
        return
    if held.nudges > _PATIENCE:
        ready = not _is_within(frame)
    else:
        ready = is_user_file[frame.f_code.co_filename] and not _is_within(frame, _CLEANUPS)
    if ready:
        raise held.release()


def _on_nudge(signum: int, frame: FrameType | None) -> None:
    if (held := _Held.current) is None:
        return
    idle, held.guard_calls = held.guard_calls == guard.calls, guard.calls
    held.nudges += 1
    # With no call to the guard since the last nudge, this is a blocking call or a bare loop.
    if idle and frame and (not _is_within(frame) or (held.nudges > _PATIENCE and _is_waiting(frame))):
        raise held.release()


def _is_waiting(frame: FrameType) -> bool:
    """Whether a kernel has called out of our code, as one does that waits for another rank."""
    return frame.f_code.co_filename == threading.__file__ or "_collectives" in frame.f_code.co_filename


class _Handler:
    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.handler = handler

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        try:
            self.handler(signum, frame)
        except BaseException as error:
            if not machine.initialized or machine.in_bad_fork:
                raise
            if _Held.current is None:
                _Held(error).start()


def _unwrapped(handler: Any) -> Any:
    if handler is _on_nudge:
        return signal.SIG_DFL
    return handler.handler if isinstance(handler, _Handler) else handler


@patch("signal", "An exception from a signal handler, raised while C++ looks up the Python guard, aborts.")
def signal_handlers(module: Any) -> None:
    def set_handler(signalnum: int, handler: Any) -> Any:
        return _unwrapped(_set_handler(signalnum, _Handler(handler) if callable(handler) else handler))

    def getsignal(signalnum: int) -> Any:
        return _unwrapped(_get_handler(signalnum))

    for function in (_Handler.__call__, _on_nudge, _on_event):
        hide_from_dynamo(function)
    module.signal, module.getsignal = set_handler, getsignal
    if threading.current_thread() is threading.main_thread():
        for number in signal.valid_signals():
            if callable(handler := _get_handler(number)):
                set_handler(number, handler)
