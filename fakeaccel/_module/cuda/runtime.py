"""Stand-ins for what torch binds of NVIDIA's own libraries: the CUDA runtime and NVTX."""

from __future__ import annotations

import enum
import itertools
import threading
from typing import NoReturn

import torch

from fakeaccel._errors import UnsupportedError
from fakeaccel._findings.reporting import fatal
from fakeaccel._machine import storages
from fakeaccel._machine.state import local
from fakeaccel._module import memory


class _Error(enum.IntEnum):
    success = 0


class Runtime:
    """What `torch.cuda.cudart()` gives. As without a profiler attached, its switches do nothing."""

    cudaError = _Error

    def cudaProfilerStart(self) -> _Error:
        return _Error.success

    cudaProfilerStop = cudaProfilerStart

    def cudaMemGetInfo(self, index: int) -> tuple[int, int]:
        return memory.mem_get_info(index)

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("cuda"):
            raise AttributeError(name)
        raise fatal(
            UnsupportedError(f"{name} needs NVIDIA's CUDA runtime, which the fake device does not have")
        )


class Nvtx(threading.local):
    """Ranges and marks are for an outside profiler. Without one, only their nesting shows."""

    depth = 0
    _ids = itertools.count(1)

    def rangePushA(self, message: str) -> int:
        self.depth += 1
        return self.depth - 1

    def rangePop(self) -> int:
        if not self.depth:
            return -1
        self.depth -= 1
        return self.depth

    def rangeStartA(self, message: str, stream: int = 0) -> int:
        return next(self._ids)

    def markA(self, message: object, stream: int = 0) -> None:
        pass

    deviceRangeStart, rangeEnd, deviceRangeEnd = rangeStartA, markA, markA


class _RawAllocations(dict[int, torch.Tensor]):
    """What `caching_allocator_alloc` has given one process, by address."""


def raw_alloc(nbytes: int, stream_id: int) -> int:
    stream = local.context.find_stream(torch._C.Stream(stream_id, local.index, 1))
    tensor = storages.allocate(stream, (nbytes,), (1,), torch.uint8)
    local.context.parts[_RawAllocations][tensor.data_ptr()] = tensor
    return tensor.data_ptr()


def raw_delete(address: int) -> None:
    if local.context.parts[_RawAllocations].pop(address, None) is None and address:
        raise RuntimeError(f"invalid device pointer: {address:#x}")
