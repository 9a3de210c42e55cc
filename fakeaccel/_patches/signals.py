"""Letting a signal handler's exception, such as Ctrl-C's, out only where it cannot abort the process.

C++ looks up the Python guard from code that cannot take an exception, and that lookup runs signal
handlers. So a handler runs at once, but what it raises is held back until the main thread is seen
to be in Python code, or stuck in one call.
"""

from __future__ import annotations

import _thread
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from fakeaccel._bridge.dynamo import hide_from_dynamo
from fakeaccel._bridge.guard import device_guard
from fakeaccel._bridge.guesses import is_in_kernel, is_in_users_code
from fakeaccel._machine.state import local, machine
from fakeaccel._ranks.isolation.sleep import plain_sleep
from fakeaccel._ranks.waiting import is_waiting
from fakeaccel._registry import Changes, patch

_NUDGE = getattr(signal, "SIGURG", None)  # ignored by default, so a late one is harmless
_NUDGE_SECONDS = 0.02
_NUDGES_FOR_USER = 10  # nudges for which to wait for the user's own code, rather than raise in torch's

_set_handler, _get_handler = signal.signal, signal.getsignal


def _progress() -> int:
    """It grows while the device is in use. CUDA's guard is C++, and counts no calls."""
    return device_guard().calls + sum(stream.tick for stream in list(local.streams.values()))


class _Held:
    """An exception on its way to the main thread."""

    current: _Held | None = None

    def __init__(self, error: BaseException) -> None:
        self.error = error
        self.nudges = 0
        self.progress = _progress()

    def start(self) -> None:
        _Held.current = self
        device_guard().__enter__()  # so that it counts its calls
        if _NUDGE and _get_handler(_NUDGE) in (signal.SIG_DFL, signal.SIG_IGN, _on_nudge):
            _set_handler(_NUDGE, _on_nudge)
            _thread.start_new_thread(self.nudge, (threading.get_ident(),))
        sys.setprofile(_on_event)

    def nudge(self, main_thread: int) -> None:
        while _Held.current is self:
            plain_sleep(_NUDGE_SECONDS)
            if _Held.current is self and _NUDGE:
                signal.pthread_kill(main_thread, _NUDGE)

    def release(self) -> BaseException:
        _Held.current = None
        device_guard().__exit__()
        sys.setprofile(None)
        return self.error.with_traceback(None)


def _on_event(frame: FrameType, event: str, arg: object) -> None:
    if (held := _Held.current) is None:
        return
    if is_in_users_code(frame) or (held.nudges > _NUDGES_FOR_USER and not is_in_kernel(frame)):
        raise held.release()


def _on_nudge(signum: int, frame: FrameType | None) -> None:
    if (held := _Held.current) is None:
        return
    idle, held.progress = held.progress == _progress(), _progress()
    held.nudges += 1
    # With no use of the device since the last nudge, this is a blocking call or a bare loop.
    if idle and frame and (not is_in_kernel(frame) or (held.nudges > _NUDGES_FOR_USER and is_waiting())):
        raise held.release()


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
def signal_handlers(module: Any, change: Changes) -> None:
    def set_handler(signalnum: int, handler: Any) -> Any:
        return _unwrapped(_set_handler(signalnum, _Handler(handler) if callable(handler) else handler))

    def getsignal(signalnum: int) -> Any:
        return _unwrapped(_get_handler(signalnum))

    for function in (_Handler.__call__, _on_nudge, _on_event):
        hide_from_dynamo(function)
    change.replace(module, "signal", set_handler)
    change.replace(module, "getsignal", getsignal)
    change.note("each handler, which is wrapped; and SIGURG's, while an exception is held back")
    if threading.current_thread() is threading.main_thread():
        for number in signal.valid_signals():
            if callable(handler := _get_handler(number)):
                set_handler(number, handler)
