"""Which devices there are, and which one is current."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from fakeaccel._identity import identity
from fakeaccel._machine.state import channels, index_of, local, machine

Device = torch.device | str | int | None


@dataclasses.dataclass(frozen=True)
class _DeviceProperties:
    name: str
    total_memory: int
    major: int
    minor: int
    multi_processor_count: int


def is_available() -> bool:
    """Whether the device can be used, which is so once it is installed."""
    return bool(local.context.devices)


def device_count() -> int:
    """How many devices there are: the `device_count` of `fakeaccel.install`."""
    return len(local.context.devices)


def init() -> None:
    """Start the device now, as its first use would. A child that is forked afterwards cannot use it."""
    local.context.start()


def is_initialized() -> bool:
    """Whether this process, or in-process rank, has used a device, chosen one or asked for the current one.

    As on CUDA, counting the devices, seeding them and reading memory statistics do not start them.
    `DeviceMesh` selects the device of `LOCAL_RANK` only while this is false.
    """
    return local.context.started and not machine.in_bad_fork


def current_device() -> int:
    """The index of this thread's current device, which is what "hpu" without an index means."""
    local.context.start()
    return local.index


def set_device(device: Device) -> None:
    """Make `device` current in this thread. A negative index changes nothing."""
    _exchange_device(_get_device_index(device))


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    local.context.start()
    previous, local.index = local.index, machine.check_index(index)
    return previous


def _get_device_index(device: Any, optional: bool = False, allow_cpu: bool = False) -> int:
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, _DeviceContext):
        return device.idx
    if isinstance(device, int):
        return device
    if isinstance(device, torch.device):
        if allow_cpu and device.type == "cpu":
            return -1
        if identity.is_ours(device) and device.index is not None:
            return device.index
    index = index_of(device)
    if not optional:
        raise ValueError(f"Expected a torch.device with a specified index or an integer, but got: {device}")
    return index


class device:
    """A context manager that makes a device current. A negative index changes nothing."""

    def __init__(self, device: Device) -> None:
        self.idx = _get_device_index(device, optional=True)
        self.prev_idx = -1

    def __enter__(self) -> None:
        self.prev_idx = _exchange_device(self.idx)

    def __exit__(self, *exc_info: object) -> None:
        _exchange_device(self.prev_idx)


_DeviceContext = device


class device_of(device):
    """A context manager that makes the device of a tensor or storage current, if it is one of ours."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if identity.is_ours(obj.device) else -1)


def synchronize(device: Device = None) -> None:
    """Wait for the work of every stream of a device."""
    index = index_of(device)
    channels.synchronize("synchronize", local.streams[index], local.context.mark(index))


def get_device_properties(device: Device = None) -> _DeviceProperties:
    """A device's `name`, `total_memory`, `major`, `minor` and `multi_processor_count`, from the profile."""
    name, capability = get_device_name(device), get_device_capability(device)
    return _DeviceProperties(name, machine.memory.capacity, *capability, machine.profile.multiprocessors)


def get_device_name(device: Device = None) -> str:
    """A device's name, from the profile in force: "fakeaccel generic", or "Tesla T4 (fakeaccel)"."""
    index_of(device)
    local.context.start()
    profile = machine.profile
    return f"{profile.device_name} (fakeaccel)" if profile.device_name else f"fakeaccel {profile.name}"


def get_device_capability(device: Device = None) -> tuple[int, int]:
    """The major and minor version of a device: the profile's, if it has them."""
    index_of(device)
    local.context.start()
    return machine.profile.capability or identity.default_capability


def can_device_access_peer(device: Device, peer_device: Device) -> bool:
    """Whether one device can reach another's memory, which is so for any two that differ."""
    local.context.start()
    return index_of(device) != index_of(peer_device)


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Whether the profile in force has bfloat16. A GPU below capability 8 only emulates it."""
    local.context.start()
    is_native = (machine.profile.capability or (8, 0)) >= (8, 0)
    return _has_dtype(torch.bfloat16) and (including_emulation or is_native)


def is_tf32_supported() -> bool:
    """Always false: float32 products keep their full precision."""
    return False


def get_amp_supported_dtype() -> list[torch.dtype]:
    """The dtypes that `torch.autocast` may cast to under the profile in force."""
    return list(filter(_has_dtype, (torch.float16, torch.bfloat16, torch.float32, torch.float64)))


def _has_dtype(dtype: torch.dtype) -> bool:
    return dtype not in machine.profile.missing_dtypes


def _is_in_bad_fork() -> bool:
    return machine.in_bad_fork
