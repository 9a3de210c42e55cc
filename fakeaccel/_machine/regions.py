"""Borrowing the bytes of a device tensor as a CPU tensor, without a copy."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from fakeaccel._bridge.recursion import require_stack
from fakeaccel._bridge.sites import describe, user_site
from fakeaccel._errors import DeviceMismatchError, FakeAccelError
from fakeaccel._findings.reporting import fatal
from fakeaccel._identity import identity
from fakeaccel._machine.activity import Request
from fakeaccel._machine.adoption import adopt, allocation_at, array_of
from fakeaccel._machine.memory import Allocation, Region
from fakeaccel._machine.state import channels, local
from fakeaccel._machine.tensors import CPU, Geometry, alias, copy_bits, cpu_kernel, extent, geometry_of, plain

_MAX_REGIONS = 256  # per allocation: a loop over the rows of a table must not keep one for each
_as_strided = cpu_kernel(torch.ops.aten.as_strided.default)


def region_of(tensor: torch.Tensor) -> Region:
    """The region of a dense device tensor. Its `host` is shared: leave its shape alone."""
    return find_region(plain(tensor)) or _misplaced(CPU)


def find_region(tensor: torch.Tensor) -> Region | None:
    """The region of a dense tensor of no subclass, or None if it is on the CPU."""
    geometry: Any = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
    try:
        allocation: Allocation = tensor.untyped_storage().allocation  # type: ignore[attr-defined]
    except AttributeError:
        return None if tensor.is_cpu else _foreign_region(tensor.untyped_storage(), geometry)
    return allocation.regions.get(geometry) or new_region(allocation, geometry)


def host_region(tensor: torch.Tensor) -> Region:
    """The region of a CPU tensor."""
    return Region(None, None, geometry_of(tensor), tensor)


def borrow(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor with the bytes, and so the values, of a dense device tensor. No observer hears of it."""
    return with_bits_of(tensor, region_of(tensor).host)


def with_bits_of(tensor: torch.Tensor, host: torch.Tensor) -> torch.Tensor:
    """`host`, with the lazy conjugation and negation that `tensor` has."""
    if tensor.is_conj() or tensor.is_neg():
        return copy_bits(tensor, alias(host.untyped_storage(), geometry_of(host)))
    return host


def _alias_of(host: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    require_stack()
    if geometry[0] is host.dtype:
        return _as_strided(host, *geometry[1:])  # type: ignore[no-any-return]
    if extent(geometry) > host.untyped_storage().nbytes():
        raise RuntimeError("out of bounds")
    return alias(host.untyped_storage(), geometry)


def new_region(allocation: Allocation, geometry: Geometry) -> Region:
    host = allocation.host
    if allocation.array is None:
        allocation.array = array_of(host)
    if geometry != allocation.geometry:
        try:
            host = _alias_of(host, geometry)
        except RecursionError:
            raise
        except RuntimeError:
            raise _freed(geometry, allocation.nbytes) from None
    regions = allocation.regions
    if len(regions) >= _MAX_REGIONS:
        regions.pop(next(iter(regions)), None)
    region = regions[geometry] = Region(allocation, allocation.stream.index, geometry, host)
    if allocation.history is None:
        region.sole_stream = allocation.stream
    return region


def _foreign_region(storage: torch.UntypedStorage, geometry: Geometry) -> Region:
    """The region of a storage that C++ made from an address, as DLPack and `torch.save` do."""
    dtype, shape, strides, offset = geometry
    if not identity.is_ours(storage.device):
        _misplaced(storage.device)
    if not extent(geometry):
        birth = channels.alloc.activity("alloc", local.streams[storage.device.index], Request(0, dtype))
        return region_of(adopt(alias(torch.UntypedStorage(device=CPU), geometry), birth))
    if allocation := allocation_at(address := storage.data_ptr()):
        skipped, misaligned = divmod(address - allocation.host.untyped_storage().data_ptr(), dtype.itemsize)
        if not misaligned:
            geometry = dtype, shape, strides, offset + skipped
            return allocation.regions.get(geometry) or new_region(allocation, geometry)
    raise _freed(geometry, 0)


def _misplaced(device: torch.device) -> NoReturn:
    raise fatal(
        DeviceMismatchError(
            f"Expected all tensors to be on the same device, but found at least two devices, "
            f"{identity.name} and {device}!\n  at {describe(user_site())}"
        )
    )


def _freed(geometry: Geometry, nbytes: int) -> FakeAccelError:
    return FakeAccelError(
        f"a tensor of shape {list(geometry[1])} needs {extent(geometry)} bytes, but its storage has "
        f"{nbytes}: it was freed or shrunk, and the access would be out of bounds.\n"
        f"  at {describe(user_site())}"
    )
