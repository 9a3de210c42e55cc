"""Handing device tensors to other processes and other libraries."""

from __future__ import annotations

from typing import Any

import torch

from fakeaccel._machine import sharing
from fakeaccel._machine.state import machine
from fakeaccel._registry import patch


@patch("torch.multiprocessing.reductions", "torch shares only CPU and CUDA memory between processes.")
def shared_storages(module: Any) -> None:
    def reduce_storage(storage: torch.UntypedStorage) -> Any:
        if storage.device.type != machine.settings.name:
            return module.reduce_storage(storage)
        return sharing.open_shared, (sharing.export(storage), storage.device.index)

    module.reduction.register(torch.UntypedStorage, reduce_storage)


@patch("torch", "`Tensor.__dlpack_device__` knows a PrivateUse1 device only by a name that none has.")
def dlpack_device(module: Any) -> None:
    original = module.Tensor.__dlpack_device__

    def __dlpack_device__(self: torch.Tensor) -> Any:
        if self.device.type == machine.settings.name and not torch.overrides.has_torch_function_unary(self):
            return module.utils.dlpack.DLDeviceType.kDLExtDev, self.device.index
        return original(self)

    module.Tensor.__dlpack_device__ = __dlpack_device__
