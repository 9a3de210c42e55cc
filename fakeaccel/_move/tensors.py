"""Passing a tensor between the CPU and the device without a copy, since on the CPU numpy shares its bytes."""

from __future__ import annotations

import torch
from torch import Tensor

from fakeaccel._identity import identity
from fakeaccel._machine.activity import CopyMode
from fakeaccel._machine.adoption import adopt_in_place
from fakeaccel._machine.regions import borrow, region_of
from fakeaccel._machine.state import channels, local

_MOVE = "move"


def is_plain(tensor: Tensor) -> bool:
    """Whether it is dense, and no transform has wrapped it."""
    dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return dense and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def on_device(tensor: Tensor) -> Tensor:
    """A new CPU tensor, as if it had been made on the current device: a leaf, with the same strides."""
    if type(tensor) is not Tensor or tensor.is_quantized or tensor.is_mkldnn:
        return tensor
    if torch._C._are_functorch_transforms_active() or torch._C._is_tracing() or tensor.grad_fn:
        return tensor.to(identity.name)
    if not is_plain(tensor) or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().to(identity.name).requires_grad_(tensor.requires_grad)
    host = tensor.detach()
    torch.empty(0, dtype=host.dtype, device=identity.name)  # starts the device, and asks the profile
    stream = local.streams[local.index]
    moved = adopt_in_place(host, channels.copy.activity(_MOVE, stream, CopyMode.AT_THE_CALL))
    return moved.requires_grad_() if tensor.requires_grad else moved


def was_moved(tensor: Tensor) -> bool:
    """Whether its memory came from `on_device`."""
    allocation = region_of(tensor).allocation if is_plain(tensor) else None
    return allocation is not None and allocation.birth.name == _MOVE


def on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor with the bytes of a device tensor, whose work is complete."""
    if not is_plain(tensor) or tensor.requires_grad:
        return tensor.cpu()
    tensor.cpu()  # so that the checks see a read
    return borrow(tensor).detach()
