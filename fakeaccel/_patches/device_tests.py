"""torch's own generator of tests for each device type."""

from __future__ import annotations

import warnings
from typing import Any

from fakeaccel._machine.state import machine
from fakeaccel._registry import patch


@patch("torch.testing._internal.common_utils", "It notes the devices when imported, which may be too early.")
def test_flags(module: Any) -> None:
    name = machine.settings.name
    module.TEST_HPU = name == "hpu"
    module.TEST_PRIVATEUSE1, module.TEST_PRIVATEUSE1_DEVICE_TYPE = True, name
    if name not in module.NATIVE_DEVICES:
        module.NATIVE_DEVICES = (*module.NATIVE_DEVICES, name)


@patch(
    "torch.testing._internal.common_device_type",
    'It chooses its devices when imported, and makes every test twice for a device named "hpu".',
)
def device_type_tests(module: Any) -> None:
    module.TEST_HPU = False
    if module.PrivateUse1TestBase in module.device_type_test_bases:
        return
    module.device_type_test_bases.append(module.PrivateUse1TestBase)
    module.NATIVE_DEVICES = (*module.NATIVE_DEVICES, machine.settings.name)
    if missed := [each.__name__ for each in module.CPUTestBase.__subclasses__()]:
        warnings.warn(
            f"{', '.join(missed)} were generated before fakeaccel.install(), so they have no "
            f"{machine.settings.name} twins. Install the device first, or use pytest --fakeaccel",
            stacklevel=1,
        )
