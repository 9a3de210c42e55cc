"""The steps that make torch know the device, in the order that they must come in."""

from __future__ import annotations

import os
from typing import Any

import torch

from fakeaccel import _checks, _module, _ops
from fakeaccel._bridge.dynamo import hide_from_dynamo
from fakeaccel._bridge.guard import device_guard, hooks
from fakeaccel._errors import UnsupportedError, UsageError
from fakeaccel._identity import identity
from fakeaccel._install import patches  # noqa: F401
from fakeaccel._install.requirements import NEWEST_TESTED, OLDEST
from fakeaccel._machine import lifetime
from fakeaccel._machine.state import machine
from fakeaccel._registry import Changes, import_hook, patch, registry
from fakeaccel._settings import Settings, SettingsError

_UNNAMED = "privateuseone"
_TORCH_BACKENDS = ("gloo", "nccl", "mpi", "ucc", "xccl", "fake", "undefined")
# Device types that torch reserves and has no module for. "hpu" is the one that it lends out.
_RESERVED = (
    *("hip", "ve", "fpga", "maia", "xla", "lazy", "vulkan", "meta"),
    *("ipu", "opengl", "opencl", "ideep", "mkldnn"),
)


def register(settings: Settings) -> None:
    _check_vacancy(settings)
    machine.settings = settings
    identity.adopt(settings)
    for step in (early_engine, device_backend, storage_methods, forks, import_hook):
        step.apply()
    try:
        _ops.register()
    except (AttributeError, ImportError) as error:
        raise UnsupportedError(
            f"torch {torch.__version__} lacks something that fakeaccel relies on: {error}. "
            f"It is tested with torch {OLDEST} to {NEWEST_TESTED}"
        ) from error
    _checks.register()
    machine.installed = True
    registry.activate()


def _check_vacancy(settings: Settings) -> None:
    taken = torch._C._get_privateuse1_backend_name()
    if taken != _UNNAMED or hasattr(torch, _UNNAMED):
        raise UsageError(
            f"this process already has the PrivateUse1 backend {taken!r}, and torch has room for only one. "
            f"Do not import its package, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0 if torch loads it by itself"
        )
    name = settings.name
    if (
        name in _RESERVED
        or hasattr(torch, name)
        or hasattr(torch.Tensor, name)
        or hasattr(torch.nn.Module, name)
    ):
        raise SettingsError(f"the device cannot be named {name!r}: torch already uses that name")
    if settings.backend in _TORCH_BACKENDS:
        raise SettingsError(f"the backend cannot be named {settings.backend!r}: torch already uses that name")


@patch(
    "torch.autograd",
    "An engine that starts after the device gets a thread for it, and then will not run after a fork.",
    when="at install",
)
def early_engine(module: Any, change: Changes) -> None:
    with torch.inference_mode(False), torch.enable_grad(), torch._C._DisableTorchDispatch():
        torch.ones((), device="cpu", requires_grad=True).clone().backward()
    change.note("the autograd engine is started")


@patch("torch.utils.backend_registration", "It makes PrivateUse1 this device.", when="at install")
def device_backend(module: Any, change: Changes) -> None:
    name = identity.name
    module._setup_privateuseone_for_python_backend(name, _module.build(name, change), hooks, device_guard())
    identity.first_device = torch.device(name, 0)  # only now does torch know the name
    hide_from_dynamo(lifetime.release)
    change.claim(module, "_privateuse1_backend_name")
    change.claim(torch, name)
    for cls in (torch.Tensor, torch.nn.Module, torch.nn.utils.rnn.PackedSequence):
        change.claim(cls, *(each for each in (name, f"is_{name}") if each in vars(cls)))
    for enumeration in (torch._C._autograd.DeviceType, torch._C._profiler.ProfilerActivity):
        change.claim(enumeration, name.upper(), "__repr__", "__str__", "name")
    change.note("PrivateUse1's name, guard, hooks and kernels")
    change.claim(torch.UntypedStorage(), "allocation")


@patch("torch.utils.backend_registration", 'Storages have methods only for "hpu".', when="at install")
def storage_methods(module: Any, change: Changes) -> None:
    if not hasattr(torch.UntypedStorage, identity.name):
        module._generate_storage_methods_for_privateuse1_backend(identity.name)
        for cls in (torch.storage._StorageBase, torch.TypedStorage):
            change.claim(cls, identity.name, f"is_{identity.name}")


@patch("os", "A forked child cannot use a real device that its parent has used.", when="at install")
def forks(module: Any, change: Changes) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=machine.note_fork)
        change.note("a hook that runs in forked children")
