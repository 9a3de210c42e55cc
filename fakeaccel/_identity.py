"""What the device is to torch: its type, its dispatch keys and its backend's name."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fakeaccel._settings import Settings

if TYPE_CHECKING:
    import torch


class Identity:
    """`install` fills it in. Until then it has no attributes, so no module can read one as it is imported."""

    __slots__ = ("backend", "device_type", "dispatch_key", "dlpack_type", "first_device", "name")

    name: str  # of the device type, such as "hpu"
    backend: str  # of the collectives, such as "hccl"
    first_device: torch.device  # the one on which torch can make tensors
    dispatch_key: str
    device_type: torch._C._autograd.DeviceType  # as C++ knows it
    dlpack_type: torch.utils.dlpack.DLDeviceType

    def adopt(self, settings: Settings) -> None:
        """Be the PrivateUse1 device that `settings` names."""
        import torch

        self.name, self.backend = settings.name, settings.backend
        self.dispatch_key = "PrivateUse1"
        self.device_type = torch._C._autograd.DeviceType.PrivateUse1
        self.dlpack_type = torch.utils.dlpack.DLDeviceType.kDLExtDev

    def key(self, functionality: str = "") -> str:
        """The dispatch key for a functionality such as "Autograd" or "Sparse", or for dense tensors."""
        return functionality + self.dispatch_key

    def is_ours(self, device: torch.device) -> bool:
        return device.type == self.name


identity = Identity()
