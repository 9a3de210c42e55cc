"""Installing the device.

torch is imported only inside `install`, because importing it may itself call `install`.
"""

from __future__ import annotations

import dataclasses
import importlib
import os
import threading
from typing import TYPE_CHECKING, Any

from fakeaccel._errors import UsageError
from fakeaccel._settings import VARIABLE, Settings, decode

if TYPE_CHECKING:
    from fakeaccel._profiles.profile import Profile

_FIXED = ("name", "device_count", "backend")
_lock = threading.RLock()


def install(
    *,
    name: str | None = None,
    device_count: int | None = None,
    backend: str | None = None,
    profile: str | Profile | None = None,
    gaudi: bool | None = None,
) -> None:
    """Register the fake device with torch, in this process and in every child. It cannot be undone.

    An argument left out keeps the value in force: that of an earlier call, else that of the
    `FAKEACCEL` variable, else the default. So a second call is harmless.

    Args:
        name: the device type, by default "hpu".
        device_count: how many devices there are, by default 8.
        backend: the name of the collective backend, by default "hccl".
        profile: the hardware whose limits apply, by default "generic". A later call may change it.
        gaudi: whether to provide a stand-in for `habana_frameworks`. A later call may add it.
    """
    inherited = decode(os.environ.get(VARIABLE, "")) or Settings()
    importlib.import_module("torch")  # first, as it may call `install`, which needs our modules whole
    from fakeaccel._install import requirements as _requirements

    _requirements.check_torch()
    from fakeaccel._install import configuration
    from fakeaccel._install import registration as _registration
    from fakeaccel._machine.state import machine
    from fakeaccel._profiles import profile as profiles

    with _lock:
        current = machine.settings if machine.installed else inherited
        given: dict[str, Any] = {
            "name": name,
            "device_count": device_count,
            "backend": backend,
            "gaudi": gaudi,
        }
        chosen = profiles.resolve(current.profile if profile is None else profile)
        given["profile"] = None if profile is None else profiles.encode(chosen)
        settings = dataclasses.replace(
            current, **{key: value for key, value in given.items() if value is not None}
        )
        first = not machine.installed
        if not first:
            _check_agreement(current, settings)
        if settings.gaudi:
            from fakeaccel._libraries import gaudi as _gaudi

            _gaudi.check(settings)
        if first:
            _registration.register(settings)
        if first or profile is not None:
            configuration.use_profile(chosen)
        if settings.gaudi:
            _gaudi.enable()
        machine.settings = settings
        os.environ[VARIABLE] = settings.encode()


def _check_agreement(current: Settings, wanted: Settings) -> None:
    for field in (*_FIXED, *(["gaudi"] if current.gaudi else [])):
        if (old := getattr(current, field)) != (new := getattr(wanted, field)):
            raise UsageError(
                f"the device is already installed with {field}={old!r}, by an earlier call or by the "
                f"{VARIABLE} variable, and torch cannot undo that. Use a new process for {field}={new!r}"
            )
