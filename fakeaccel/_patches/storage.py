"""Storages, which C++ would get from the device's allocator."""

from __future__ import annotations

from typing import Any

import torch

from fakeaccel._identity import identity
from fakeaccel._machine import storages
from fakeaccel._machine.state import index_of, local
from fakeaccel._registry import Changes, patch

_Base: Any = torch._C.StorageBase


def _is_ours(device: Any) -> bool:
    return device is not None and torch.device(device).type == identity.name


def _allocate(device: Any, nbytes: int) -> torch.UntypedStorage:
    stream = local.streams[index_of(device)]
    return storages.allocate(stream, (nbytes,), (1,), torch.uint8).untyped_storage()


@patch("torch.storage", "Making a storage needs a C++ allocator, and segfaults without one.")
def storage_constructor(module: Any, change: Changes) -> None:
    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(kwargs.get("device")):
            return _Base.__new__(cls, *args, **kwargs)
        device = kwargs.pop("device")
        if len(args) == 1 and isinstance(args[0], int) and not kwargs:
            return _allocate(device, args[0])
        host = _Base.__new__(module.UntypedStorage, *args, **kwargs, device="cpu")
        storage = _allocate(device, host.nbytes())
        return storage.copy_(host) if host.nbytes() else storage

    def new(self: torch.UntypedStorage) -> Any:
        return _allocate(self.device, 0) if _is_ours(self.device) else _Base.new(self)

    change.replace(module.UntypedStorage, "__new__", staticmethod(__new__))
    change.replace(module.UntypedStorage, "new", new)


@patch("torch.storage", "A storage over Python's bytes has no C++ allocator to resize it, which FSDP needs.")
def storage_resize(module: Any, change: Changes) -> None:
    def resize_(self: torch.UntypedStorage, size: int) -> Any:
        if not _is_ours(self.device):
            return _Base.resize_(self, size)
        if not isinstance(size, int):
            raise RuntimeError(f"resize_ expects an int, but got {type(size).__name__}")
        storages.resize(self, size)
        return self

    def resizable(self: torch.UntypedStorage) -> Any:
        return hasattr(self, "allocation") or _Base.resizable(self)

    change.replace(module.UntypedStorage, "resize_", resize_)
    change.replace(module.UntypedStorage, "resizable", resizable)


@patch(
    "torch.storage",
    "C++ reads and writes a device storage's file through tensors that a transform would wrap.",
)
def storage_files(module: Any, change: Changes) -> None:
    def _write_file(self: torch.UntypedStorage, *args: Any) -> Any:
        if not _is_ours(self.device):
            return _Base._write_file(self, *args)
        with torch._C._DisableFuncTorch():
            return _Base._write_file(self.cpu(), *args)

    def _set_from_file(self: torch.UntypedStorage, *args: Any) -> Any:
        if not _is_ours(self.device):
            return _Base._set_from_file(self, *args)
        host = _Base._set_from_file(module.UntypedStorage(self.nbytes(), device="cpu"), *args)
        with torch._C._DisableFuncTorch():
            return self.copy_(host)

    def copy_(self: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        if not (_is_ours(self.device) or (args and _is_ours(getattr(args[0], "device", None)))):
            return _Base.copy_(self, *args, **kwargs)
        with torch._C._DisableFuncTorch():
            return _Base.copy_(self, *args, **kwargs)

    for method in (_write_file, _set_from_file, copy_):
        change.replace(module.UntypedStorage, method.__name__, method)
