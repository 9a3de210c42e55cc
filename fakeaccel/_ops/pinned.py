"""Pinned host memory: ordinary CPU storages that are known to be pinned."""

from __future__ import annotations

import contextlib
import functools
from types import ModuleType
from typing import Any

import torch

from fakeaccel._identity import identity
from fakeaccel._machine.state import machine
from fakeaccel._ops import library
from fakeaccel._registry import Changes, patch

# No tensor carries this key, so its kernels run only in a thread that includes it.
_SCOPE_KEY = "TESTING_ONLY_GenericMode"


def pin(tensor: torch.Tensor) -> torch.Tensor:
    """Count the storage of a new CPU tensor as pinned."""
    machine.check_fork()
    if not tensor.is_cpu:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    if tensor.layout is not torch.strided:
        return tensor.pin_memory()
    machine.pinned.add(tensor.untyped_storage())
    return tensor


def is_pinned(tensor: torch.Tensor, device: torch.device | None = None) -> bool:
    if not machine.pinned or not tensor.is_cpu or (device is not None and not identity.is_ours(device)):
        return False
    return machine.pinned.owner_of(tensor.untyped_storage()) is not None


def _pin_memory(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    if device is not None and not identity.is_ours(device):
        raise RuntimeError(f"cannot pin memory for {device.type}: the accelerator is {identity.name}")

    return pin(tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor))


def pinned_allocation() -> contextlib.AbstractContextManager[Any]:
    """A scope in which C++ code on this thread can allocate with `pin_memory=True`.

    It slows every allocation in it tenfold, which is why it is a scope.
    """
    return torch._C._IncludeDispatchKeyGuard(torch._C._dispatch_key_parse(_SCOPE_KEY))


def _allocate(name: str, *args: Any, pin_memory: bool | None = None, **options: Any) -> torch.Tensor:
    with torch._C._ExcludeDispatchKeyGuard(library.key_set(_SCOPE_KEY)):
        tensor: torch.Tensor = library.find_op(name)(*args, **options)
    return pin(tensor) if pin_memory else tensor


@patch("torch", "CPU's kernels for pinning ask the device's C++ hooks for an allocator.")
def pinned_memory(module: ModuleType, change: Changes) -> None:
    library.register("is_pinned", is_pinned, "CPU")
    library.register("_pin_memory", _pin_memory, "CPU")
    change.note("the kernels of aten::is_pinned and aten::_pin_memory at CPU")
    for name in ("empty.memory_format", "empty_strided"):
        library.register(name, functools.partial(_allocate, name), _SCOPE_KEY)
    library.register_fallback(torch.library.fallthrough_kernel, _SCOPE_KEY)
    change.note(f"the dispatch key {_SCOPE_KEY}")
