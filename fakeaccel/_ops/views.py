"""The kernels that change how a tensor lies over its storage, and touch no values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fakeaccel._bridge.recursion import require_stack
from fakeaccel._errors import DeviceMismatchError
from fakeaccel._findings.reporting import fatal
from fakeaccel._identity import identity
from fakeaccel._machine.regions import region_of
from fakeaccel._machine.state import channels, local
from fakeaccel._machine.storages import allocate, grow, lay_out
from fakeaccel._ops import library

# torch's CPU kernels for these never look at the device.
_DEVICE_BLIND = (
    *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("is_set_to", "_nested_view_from_buffer"),
)
_resize = library.kernel_at("resize_", "CPU")


def _on_any_device(name: str) -> Callable[..., Any]:
    kernel = library.kernel_at(name, "CPU")

    def view(*args: Any) -> Any:
        require_stack()
        return kernel(*args)

    return view


def resize_(tensor: Tensor, size: Sequence[int], **options: Any) -> Tensor:
    if tuple(size) != tensor.shape and min(size, default=1) > 0:
        needed = (tensor.storage_offset() + math.prod(size)) * tensor.dtype.itemsize
        grow(tensor.untyped_storage(), int(needed), tensor.dtype)
    _resize(tensor, size, **options)
    return tensor


def set_storage(
    tensor: Tensor,
    storage: torch.UntypedStorage,
    offset: int,
    size: Sequence[int],
    stride: Sequence[int] = (),
) -> Tensor:
    if storage.device != tensor.device:
        raise fatal(
            DeviceMismatchError(
                f'Attempted to set the storage of a tensor on device "{tensor.device}" to a storage on '
                f'different device "{storage.device}". The devices must match.'
            )
        )
    if stride and len(stride) != len(size):
        raise RuntimeError(f"unequal size length ({len(size)}) and stride length ({len(stride)})")
    strides = stride or [math.prod(max(each, 1) for each in size[dim + 1 :]) for dim in range(len(size))]
    lay_out(tensor, storage, (tensor.dtype, tuple(size), tuple(strides), offset))
    return tensor


def set_whole_storage(tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
    return set_storage(tensor, storage, 0, [storage.nbytes() // tensor.dtype.itemsize])


def set_tensor(tensor: Tensor, source: Tensor) -> Tensor:
    return set_storage(
        tensor, source.untyped_storage(), int(source.storage_offset()), source.shape, source.stride()
    )


def set_nothing(tensor: Tensor) -> Tensor:
    return set_tensor(tensor, allocate(local.streams[tensor.device.index], (0,), (1,), tensor.dtype))


def record_stream(tensor: Tensor, stream: torch.Stream) -> None:
    timeline = local.context.find_stream(stream)
    # FSDP records a stream on a tensor whose storage it has freed.
    if tensor.untyped_storage().nbytes():
        channels.record_stream(timeline, [region_of(tensor)])


def can_share_data(tensor: Tensor, source: Tensor) -> bool:
    """Whether `tensor.data = source` may work in place, which `Module.to` needs to keep weights tied."""
    if tensor.layout is not torch.strided and tensor.device.type != source.device.type:
        return False  # torch swaps the parts of a sparse tensor only between the devices that it knows
    devices = {tensor.device.type, source.device.type} - {"cpu", identity.name}
    return not devices and _kind(tensor) == _kind(source)


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.layout, tensor.is_nested, tensor.is_quantized


KERNELS: dict[str, Callable[..., Any]] = {
    **{name: _on_any_device(name) for name in _DEVICE_BLIND},
    "resize_": resize_,
    "set_": set_nothing,
    "set_.source_Storage": set_whole_storage,
    "set_.source_Storage_storage_offset": set_storage,
    "set_.source_Tensor": set_tensor,
    "record_stream": record_stream,
}
