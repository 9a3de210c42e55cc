"""The steps that make torch know the device, in the order that they must come in."""

from __future__ import annotations

import os

import torch
from torch.utils import backend_registration

from fakeaccel import _checks, _collectives, _module, _ops, _patches
from fakeaccel._bridge.guard import Guard, guard, hooks
from fakeaccel._errors import UnsupportedError, UsageError
from fakeaccel._install.requirements import NEWEST_TESTED, OLDEST
from fakeaccel._machine import memory
from fakeaccel._machine.state import machine
from fakeaccel._ops.library import hide_from_dynamo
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
    _start_autograd()
    machine.settings = settings
    try:
        backend_registration._setup_privateuseone_for_python_backend(
            settings.name, _module.build(settings.name), hooks, guard
        )
        if not hasattr(torch.UntypedStorage, settings.name):  # torch has these built in for "hpu"
            backend_registration._generate_storage_methods_for_privateuse1_backend(settings.name)
        hide_from_dynamo(Guard.type_)
        hide_from_dynamo(memory.release)
        _ops.register()
        _collectives.register()
        _checks.register()
    except (AttributeError, ImportError) as error:
        raise UnsupportedError(
            f"torch {torch.__version__} lacks something that fakeaccel relies on: {error}. "
            f"It is tested with torch {OLDEST} to {NEWEST_TESTED}"
        ) from error
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=machine.note_fork)
    machine.installed = True
    _patches.activate()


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


def _start_autograd() -> None:
    """Start the engine before it can see a device: with a thread for one, it will not run after a fork."""
    with torch.inference_mode(False), torch.enable_grad(), torch._C._DisableTorchDispatch():
        torch.ones((), device="cpu", requires_grad=True).clone().backward()
