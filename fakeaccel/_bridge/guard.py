"""The device guard and hooks that torch's C++ asks about the device."""

from __future__ import annotations

import ctypes
import threading

import torch

from fakeaccel._identity import identity

_raise_if_pending = ctypes.pythonapi.PyErr_Occurred  # ctypes raises a pending error after any call


class _Caught(threading.local):
    error: BaseException | None = None


class Guard(torch._C._acc.DeviceGuard):
    """C++ calls `type_` from code that cannot take an exception, even while one is pending."""

    # While an error is pending, a lookup that misses a `__dict__` fails.
    __slots__ = ("calls", "caught")

    def __init__(self) -> None:
        super().__init__()
        self.calls = 0
        self.caught = _Caught()  # for the autograd engine to raise again

    def type_(self) -> torch._C._autograd.DeviceType:  # type: ignore[override]
        try:
            _raise_if_pending()
        except BaseException as error:
            self.caught.error = error
        self.calls += 1
        return identity.device_type


class Hooks(torch._C._acc.PrivateUse1Hooks):
    def is_available(self) -> bool:
        return True

    def is_built(self) -> bool:
        return True

    def has_primary_context(self, device_index: int) -> bool:
        return True


guard = Guard()
hooks = Hooks()
