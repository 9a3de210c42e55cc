"""How the device presents itself to torch."""

from __future__ import annotations

import unittest

import torch

from harness._testing.suite import Suite, cases, expect, refused
from harness._vendor.sides import device_side

_MAKERS = {
    "empty": lambda device: torch.empty(2, device=device),
    "empty_strided": lambda device: torch.empty_strided((2,), (1,), device=device),
    "ones": lambda device: torch.ones(2, device=device),
    "to": lambda device: torch.ones(2).to(device),
}


class Registration(Suite):
    """The device's name, its module `torch.<name>`, and `torch.accelerator`."""

    def _require_accelerator(self) -> None:
        if self.device.type == "cpu":
            raise unittest.SkipTest("CPU is not an accelerator")

    def test_device_string(self) -> None:
        """`torch.device` parses the device's name with an index."""
        device = torch.device(f"{self.device.type}:0")
        self.assert_equal((device.type, device.index), (self.device.type, 0))

    def test_module_is_found(self) -> None:
        """`torch.<device type>` and `torch.get_device_module` give the same module."""
        self.require("device_module")
        expect(
            self.module is getattr(torch, self.device.type), "torch.<device type> is not the device's module"
        )
        expect(torch.get_device_module(self.device) is self.module, "get_device_module gives another module")

    def test_device_count(self) -> None:
        """`device_count` returns an int of at least 1."""
        count = self.module.device_count()
        expect(type(count) is int and count >= 1, f"device_count() is {count!r}")

    def test_current_device(self) -> None:
        """`current_device` returns the index that `set_device` was given."""
        self._require_accelerator()
        self.module.set_device(0)
        self.assert_equal(self.module.current_device(), 0)

    @cases(maker=_MAKERS)
    def test_tensor_reports_device(self, maker: str) -> None:
        """A tensor and its storage report the device with its index, however it was spelled."""
        for spelling in (self.device, self.device.type, str(self.device)):
            tensor = _MAKERS[maker](spelling)
            self.assert_equal(tensor.device, self.device)
            if not self._support.why_not("storages"):
                self.assert_equal(tensor.untyped_storage().device, self.device)

    @cases(maker=_MAKERS)
    def test_index_out_of_range(self, maker: str) -> None:
        """Making a tensor on a device beyond the last raises."""
        self._require_accelerator()
        missing = torch.device(self.device.type, self.module.device_count())
        with refused(f"a tensor on {missing}"):
            _MAKERS[maker](missing)

    def test_set_device_out_of_range(self) -> None:
        """Selecting a device beyond the last raises, and leaves the current device unchanged."""
        self._require_accelerator()
        for set_device in (self.module.set_device, torch.accelerator.set_device_index):
            with refused("making a missing device current"):
                set_device(self.module.device_count())
        self.assert_equal(self.module.current_device(), 0)

    def test_is_the_accelerator(self) -> None:
        """`torch.accelerator` names the device, and agrees with its module."""
        self._require_accelerator()
        accelerator = torch.accelerator
        self.assert_equal(getattr(accelerator.current_accelerator(), "type", None), self.device.type)
        self.assert_equal(accelerator.is_available(), True)
        self.assert_equal(accelerator.device_count(), self.module.device_count())
        self.assert_equal(accelerator.current_device_index(), self.module.current_device())
        accelerator.synchronize()

    def test_default_device(self) -> None:
        """`with device:` places new tensors and modules, until the block ends."""
        with device_side(self.harness), self.device:
            made = [torch.ones(2), torch.nn.Linear(2, 2).weight]
        self.assert_equal([tensor.device for tensor in made], [self.device] * 2)
        self.assert_equal(torch.ones(2).device, torch.device("cpu"))

    def test_printing(self) -> None:
        """A tensor's `repr` shows its values and its device."""
        text = repr(torch.tensor([1.5, -2.0]).to(self.device))
        suffix = "" if self.device.type == "cpu" else f", device='{self.device}'"
        self.assert_equal(text, f"tensor([ 1.5000, -2.0000]{suffix})")
