"""What the device is to torch: PrivateUse1 under a name of the user's choice, or CUDA itself.

Ops, checks and collectives read these facts, and never ask which of the two is in force.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fakeaccel._settings import Settings

if TYPE_CHECKING:
    import torch


class Identity:
    """`install` fills it in. Until then it has no attributes, so no module can read one as it is imported."""

    __slots__ = (
        *(
            "backend",
            "backend_plugin",
            "blank_device",
            "default_capability",
            "device_type",
            "dispatch_key",
            "dlpack_type",
        ),
        *("name", "obeys_visible_devices"),
    )

    name: str  # of the device type, such as "hpu"
    backend: str  # of the collectives, such as "hccl"
    backend_plugin: str  # the name under which c10d knows our groups
    blank_device: torch.device  # the one on which torch can make tensors
    dispatch_key: str
    device_type: torch._C._autograd.DeviceType  # as C++ knows it
    dlpack_type: torch.utils.dlpack.DLDeviceType
    default_capability: tuple[int, int]  # under a profile that has none
    obeys_visible_devices: bool  # whether CUDA_VISIBLE_DEVICES chooses among the devices

    def adopt(self, settings: Settings) -> None:
        """Be the device that `settings` asks for."""
        import torch

        self.name, self.backend = settings.name, settings.backend
        self.obeys_visible_devices = settings.cuda
        if settings.cuda:
            self.dispatch_key = "CUDA"
            self.dlpack_type = torch.utils.dlpack.DLDeviceType.kDLCUDA
            self.backend_plugin = "fakeaccel"  # for "nccl", c10d would build its own
            self.default_capability = 8, 0
        else:
            self.dispatch_key = "PrivateUse1"
            self.dlpack_type = torch.utils.dlpack.DLDeviceType.kDLExtDev
            self.backend_plugin = settings.backend
            self.default_capability = 1, 0
        self.device_type = getattr(torch._C._autograd.DeviceType, self.dispatch_key)

    def key(self, functionality: str = "") -> str:
        """The dispatch key for a functionality such as "Autograd" or "Sparse", or for dense tensors."""
        return functionality + self.dispatch_key

    def is_ours(self, device: torch.device) -> bool:
        return device.type == self.name


identity = Identity()
