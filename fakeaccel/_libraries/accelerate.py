"""What accelerate, and transformers through it, need in order to find the device."""

from __future__ import annotations

import sys

from fakeaccel._identity import identity
from fakeaccel._machine.state import machine


def unused_device_note() -> str | None:
    """Without the Gaudi stand-in it takes the CPU in silence, and a run passes having tested nothing."""
    if (
        "accelerate" not in sys.modules
        or identity.name != "hpu"
        or machine.settings.gaudi
        or machine.initialized
    ):
        return None
    return "this process never used the device. transformers and accelerate find it only with --gaudi"
