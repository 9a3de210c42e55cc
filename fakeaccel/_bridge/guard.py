"""The device guard and hooks that torch's C++ asks about the device.

C++ calls the guard's `type_` from code that cannot take an exception. So `type_` is made of C callables
alone: it has no frame in which a debugger, another thread or the recursion limit could raise one.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
import sys
import threading
import weakref
from collections.abc import Callable

import torch

from fakeaccel._identity import identity

_DeviceType = torch._C._autograd.DeviceType
_Error = ctypes.c_void_p * 3  # its class, value and traceback, each of which holds a reference


def _c_function(name: str) -> Callable[..., None]:
    function = ctypes.pythonapi[name]
    function.restype = None
    return function


_fetch_error, _restore_error = _c_function("PyErr_Fetch"), _c_function("PyErr_Restore")


class Guard(torch._C._acc.DeviceGuard):
    """Inside `with guard:` it counts its calls, and may be called while an error is pending.

    The autograd engine does that as it unwinds from a hook's exception. The guard then takes the error
    away, as Python refuses a call's result while there is one.
    """

    # While an error is pending, a lookup that misses a `__dict__` fails.
    __slots__ = ("_answers", "_errors", "_plain", "_users", "_watchful", "type_")

    type_: Callable[[], object]  # type: ignore[assignment]

    def __init__(self, device_type: _DeviceType) -> None:
        super().__init__()
        self._errors: dict[tuple[None, bytes, int], _DeviceType] = {}  # each `_Error`, with its thread
        self._users: list[None] = []
        self._answers = itertools.repeat(device_type, sys.maxsize)
        # Of the callables that return a given object, this one never checks the depth of recursion.
        self.type_ = self._plain = weakref.ref(device_type)

        error = _Error()
        fields = [ctypes.byref(error, field * ctypes.sizeof(ctypes.c_void_p)) for field in range(3)]
        fetches = itertools.starmap(_fetch_error, itertools.repeat(tuple(fields)))
        errors = zip(
            fetches, map(bytes, itertools.repeat(error)), iter(threading.get_ident, None), strict=False
        )
        self._watchful = functools.partial(next, map(self._errors.setdefault, errors, self._answers))

    def __enter__(self) -> None:
        self._users.append(None)
        self.type_ = self._watchful

    def __exit__(self, *exc_info: object) -> None:
        self._users.pop()
        self.type_ = self._watchful if self._users else self._plain

    @property
    def calls(self) -> int:
        return sys.maxsize - operator.length_hint(self._answers)

    def take_error(self) -> BaseException | None:
        """The error that it last took from this thread, if any."""
        taken = None
        for key in list(self._errors):
            _, error, thread = key
            if thread == threading.get_ident() and self._errors.pop(key, None) is not None and any(error):
                try:
                    _restore_error(*map(ctypes.c_void_p, _Error.from_buffer_copy(error)))  # ctypes raises it
                except BaseException as error:
                    taken = error
        return taken


class Hooks(torch._C._acc.PrivateUse1Hooks):
    def is_available(self) -> bool:
        return True

    def is_built(self) -> bool:
        return True

    def has_primary_context(self, device_index: int) -> bool:
        return True


@functools.cache
def device_guard() -> Guard:
    """The process's one guard. C++ keeps only a pointer to it."""
    return Guard(identity.device_type)


hooks = Hooks()
