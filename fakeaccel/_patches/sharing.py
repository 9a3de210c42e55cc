"""Handing device tensors to other processes and other libraries."""

from __future__ import annotations

from typing import Any

import torch

from fakeaccel._identity import identity
from fakeaccel._machine import sharing
from fakeaccel._registry import Changes, patch


@patch("torch.multiprocessing.reductions", "torch shares only CPU and CUDA memory between processes.")
def shared_storages(module: Any, change: Changes) -> None:
    def reduce_storage(storage: torch.UntypedStorage) -> Any:
        if not identity.is_ours(storage.device):
            return module.reduce_storage(storage)
        return sharing.open_shared, (sharing.export(storage), storage.device.index)

    module.reduction.register(torch.UntypedStorage, reduce_storage)
    change.claim(module.reduction.ForkingPickler, "_extra_reducers")


@patch(
    "torch",
    "`Tensor.__dlpack_device__` knows a PrivateUse1 device only by a name that none has.",
    only="PrivateUse1",
)
def dlpack_device(module: Any, change: Changes) -> None:
    original = module.Tensor.__dlpack_device__

    def __dlpack_device__(self: torch.Tensor) -> Any:
        if identity.is_ours(self.device) and not torch.overrides.has_torch_function_unary(self):
            return identity.dlpack_type, self.device.index
        return original(self)

    change.replace(module.Tensor, "__dlpack_device__", __dlpack_device__)
