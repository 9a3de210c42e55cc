"""The copies between devices that `DataParallel` makes, which torch has in C++ for CUDA alone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fakeaccel._identity import identity
from fakeaccel._machine.state import index_of
from fakeaccel._module import streams as device_streams
from fakeaccel._registry import Changes, patch


def _device(index: int | None) -> torch.device:
    return torch.device("cpu") if index == -1 else torch.device(identity.name, index_of(index))


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(_device(index), non_blocking=True) for index in devices]


def _broadcast_out(tensor: Tensor, out: Sequence[Tensor]) -> list[Tensor]:
    return [target.copy_(tensor, non_blocking=True) for target in out]


def _broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int
) -> list[list[Tensor]]:
    if any(tensor.device != _device(devices[0]) for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    return [[tensor.to(_device(index), non_blocking=True) for tensor in tensors] for index in devices]


def _scatter(
    tensor: Tensor,
    devices: Sequence[int],
    chunk_sizes: list[int] | None,
    dim: int,
    streams: Sequence[Any] | None,
) -> list[Tensor]:
    chunks = tensor.split(list(chunk_sizes), dim) if chunk_sizes else tensor.chunk(len(devices), dim)
    scattered = []
    for position, chunk in enumerate(chunks):
        with _on(streams, position):
            scattered.append(chunk.to(_device(devices[position]), non_blocking=True))
    return scattered


def _scatter_out(
    tensor: Tensor, out: Sequence[Tensor], dim: int, streams: Sequence[Any] | None
) -> list[Tensor]:
    for position, chunk in enumerate(tensor.split([target.size(dim) for target in out], dim)):
        with _on(streams, position):
            out[position].copy_(chunk, non_blocking=True)
    return list(out)


def _on(streams: Sequence[Any] | None, position: int) -> contextlib.AbstractContextManager[None]:
    return device_streams.stream(streams[position] if streams and position < len(streams) else None)


def _gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    return torch.cat([tensor.to(_device(destination)) for tensor in tensors], dim)


def _gather_out(tensors: Sequence[Tensor], out: Tensor, dim: int) -> Tensor:
    return out.copy_(torch.cat([tensor.to(out.device) for tensor in tensors], dim))


@patch("torch.nn.parallel.comm", "`DataParallel` scatters, broadcasts and gathers through CUDA's C++.")
def data_parallel_copies(module: Any, change: Changes) -> None:
    functions: tuple[Callable[..., Any], ...] = (
        *(_broadcast, _broadcast_out, _broadcast_coalesced),
        *(_scatter, _scatter_out, _gather, _gather_out),
    )
    # Where a real GPU is available, DataParallel uses it whatever else is there.
    if identity.name == "cuda" or not torch.cuda.is_available():
        for function in functions:
            change.add(torch._C, function.__name__, function)
