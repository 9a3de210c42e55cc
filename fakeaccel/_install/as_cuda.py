"""The steps that make the device CUDA."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from fakeaccel import _ops
from fakeaccel._bridge.cuda_slots import Slots
from fakeaccel._errors import UsageError
from fakeaccel._install.engine import early_engine
from fakeaccel._machine.state import local
from fakeaccel._ops import cuda_branches, stock_kernels
from fakeaccel._registry import Changes, patch
from fakeaccel._settings import Settings


def check(settings: Settings) -> None:
    if torch.cuda.is_initialized() or torch.cuda._is_in_bad_fork():
        raise UsageError(
            "fakeaccel cannot be CUDA once this process has started the real one: install it before the "
            "first use of a GPU, as `fakeaccel run --cuda` does"
        )
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise UsageError(
            f"fakeaccel cannot be CUDA beside the backend {taken!r}, which torch takes for its accelerator: "
            "do not import its package, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0 if torch loads it by itself"
        )
    Slots()


def claim_device_type() -> None:
    cuda_device_type.apply()


def register_kernels() -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _ops.register()
        cuda_branches.register()
        stock_kernels.cover()


@patch("torch.cuda", "C++ asks a guard and hooks about CUDA's devices.", when="at install", only="CUDA")
def cuda_device_type(module: Any, change: Changes) -> None:
    slots = Slots()
    slots.vacate()
    early_engine.apply()  # it asks every guard for its devices
    slots.fill()
    change.note("CUDA's guard, hooks and kernels, and its entries in DDP's timers and the dispatch stubs")
    change.replace(module, "_initialized", True)
    torch._C._accelerator_getDeviceIndex()  # C++ starts CUDA at its first use, which must not be the user's
    local.keep_index_in_guard()
    change.claim(torch.UntypedStorage(), "allocation")
