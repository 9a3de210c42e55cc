"""torch's own generator of tests for each device type."""

from __future__ import annotations

import warnings
from typing import Any

from fakeaccel._identity import identity
from fakeaccel._registry import Changes, patch


@patch(
    "torch.testing._internal.common_utils",
    "It notes the devices when imported, which may be too early.",
    only="PrivateUse1",
)
def test_flags(module: Any, change: Changes) -> None:
    name = identity.name
    change.add(module, "TEST_HPU", name == "hpu")
    change.add(module, "TEST_PRIVATEUSE1", True)
    change.add(module, "TEST_PRIVATEUSE1_DEVICE_TYPE", name)
    if name not in module.NATIVE_DEVICES:
        change.replace(module, "NATIVE_DEVICES", (*module.NATIVE_DEVICES, name))


@patch(
    "torch.testing._internal.common_device_type",
    'It chooses its devices when imported, and makes every test twice for a device named "hpu".',
    only="PrivateUse1",
)
def device_type_tests(module: Any, change: Changes) -> None:
    change.add(module, "TEST_HPU", False)
    # torch sets this as it makes the first tests, whose class would be the only one with another name.
    change.replace(module.PrivateUse1TestBase, "device_type", identity.name)
    if module.PrivateUse1TestBase in module.device_type_test_bases:
        return
    module.device_type_test_bases.append(module.PrivateUse1TestBase)
    change.claim(module, "device_type_test_bases")
    change.replace(module, "NATIVE_DEVICES", (*module.NATIVE_DEVICES, identity.name))
    if missed := [each.__name__ for each in module.CPUTestBase.__subclasses__()]:
        warnings.warn(
            f"{', '.join(missed)} were generated before fakeaccel.install(), so they have no "
            f"{identity.name} twins. Install the device first, or use pytest --fakeaccel",
            stacklevel=1,
        )
