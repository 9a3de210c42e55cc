"""The steps that make the device PrivateUse1, under a name such as "hpu"."""

from __future__ import annotations

from typing import Any

import torch

from fakeaccel import _module, _ops
from fakeaccel._bridge.guard import device_guard, hooks
from fakeaccel._errors import UsageError
from fakeaccel._identity import identity
from fakeaccel._install.engine import early_engine
from fakeaccel._ops import autocast
from fakeaccel._registry import Changes, patch
from fakeaccel._settings import Settings, SettingsError

_UNNAMED = "privateuseone"
_TORCH_BACKENDS = ("gloo", "nccl", "mpi", "ucc", "xccl", "fake", "undefined")
# Device types that torch reserves and has no module for. "hpu" is the one that it lends out.
_RESERVED = (
    *("hip", "ve", "fpga", "maia", "xla", "lazy", "vulkan", "meta"),
    *("ipu", "opengl", "opencl", "ideep", "mkldnn"),
)


def check(settings: Settings) -> None:
    taken = torch._C._get_privateuse1_backend_name()
    if taken != _UNNAMED or hasattr(torch, _UNNAMED):
        raise UsageError(
            f"this process already has the PrivateUse1 backend {taken!r}, and torch has room for only one. "
            f"Do not import its package, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0 if torch loads it by itself"
        )
    name = settings.name
    if name == "cuda":
        raise SettingsError("the device cannot be named 'cuda': torch already uses that name. Give cuda=True")
    if (
        name in _RESERVED
        or hasattr(torch, name)
        or hasattr(torch.Tensor, name)
        or hasattr(torch.nn.Module, name)
    ):
        raise SettingsError(f"the device cannot be named {name!r}: torch already uses that name")
    if settings.backend in _TORCH_BACKENDS:
        raise SettingsError(f"the backend cannot be named {settings.backend!r}: torch already uses that name")


def claim_device_type() -> None:
    for step in (early_engine, device_backend, storage_methods):
        step.apply()


def register_kernels() -> None:
    _ops.register()
    autocast.register()


@patch(
    "torch.utils.backend_registration",
    "It makes PrivateUse1 this device.",
    when="at install",
    only="PrivateUse1",
)
def device_backend(module: Any, change: Changes) -> None:
    name = identity.name
    module._setup_privateuseone_for_python_backend(name, _module.build(name, change), hooks, device_guard())
    change.claim(module, "_privateuse1_backend_name")
    change.claim(torch, name)
    for cls in (torch.Tensor, torch.nn.Module, torch.nn.utils.rnn.PackedSequence):
        change.claim(cls, *(each for each in (name, f"is_{name}") if each in vars(cls)))
    for enumeration in (torch._C._autograd.DeviceType, torch._C._profiler.ProfilerActivity):
        change.claim(enumeration, name.upper(), "__repr__", "__str__", "name")
    change.note("PrivateUse1's name, guard, hooks and kernels")
    change.claim(torch.UntypedStorage(), "allocation")


@patch(
    "torch.utils.backend_registration",
    'Storages have methods only for "hpu".',
    when="at install",
    only="PrivateUse1",
)
def storage_methods(module: Any, change: Changes) -> None:
    if not hasattr(torch.UntypedStorage, identity.name):
        module._generate_storage_methods_for_privateuse1_backend(identity.name)
        for cls in (torch.storage._StorageBase, torch.TypedStorage):
            change.claim(cls, identity.name, f"is_{identity.name}")
