"""The fake device, described to the harness as a vendor would describe a real one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import fakeaccel
from fakeaccel._identity import identity
from harness import DeviceHarness


class Fake(DeviceHarness):
    """The `hpu` target. Its ranks run in this process."""

    device_type = "hpu"

    def load(self) -> None:
        fakeaccel.install()
        self.device_type = identity.name  # FAKEACCEL, or an earlier install(), may have named it

    def spawn(self, fn: Callable[..., object], args: tuple[Any, ...] = (), nprocs: int = 2) -> object:
        return fakeaccel.spawn(fn, args, nprocs)
