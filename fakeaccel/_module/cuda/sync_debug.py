"""`torch.cuda.set_sync_debug_mode`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from fakeaccel._bridge.sites import describe, locate
from fakeaccel._machine.activity import Activity
from fakeaccel._machine.memory import Region
from fakeaccel._machine.state import channels, local

_OFF, _WARN, _ERROR = range(3)
_UNSEEN = ("synchronize", "Event.synchronize")  # torch looks only at copies and at a stream's wait
_MESSAGE = "called a synchronizing CUDA operation"


class _Mode:
    """Each process has its own."""

    level = _OFF


def get_mode() -> int:
    return local.context.parts[_Mode].level


def set_mode(level: int) -> None:
    if level not in (_OFF, _WARN, _ERROR):
        raise RuntimeError("invalid value of debug_mode, expected one of 0,1,2")
    local.context.parts[_Mode].level = level
    if level and _observe not in channels.sync.before:
        channels.sync.attach(before=_observe)


def _observe(activity: Activity[object], reads: Sequence[Region], writes: Sequence[Region]) -> None:
    if activity.name in _UNSEEN:
        return
    if get_mode() == _ERROR:
        raise RuntimeError(f"{_MESSAGE}\n  at {describe(activity.site)}")
    if get_mode() == _WARN:
        warnings.warn_explicit(_MESSAGE, UserWarning, *locate(activity.site))
