"""The fake device, described to the harness as a vendor would describe a real one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import fakeaccel
from fakeaccel._identity import identity
from harness import DeviceHarness, HarnessError


class Fake(DeviceHarness):
    """The `hpu` target. Its ranks run in this process."""

    device_type = "hpu"

    def load(self) -> None:
        try:
            fakeaccel.install()
        except fakeaccel.FakeAccelError as error:  # its words say all, so no traceback is wanted
            raise HarnessError(str(error)) from None
        self.device_type = identity.name  # FAKEACCEL, or an earlier install(), may have named it
        self.device_name = f"{identity.name} (fakeaccel)"

    def spawn(self, fn: Callable[..., object], args: tuple[Any, ...] = (), nprocs: int = 2) -> object:
        return fakeaccel.spawn(fn, args, nprocs)
