"""Which copies use pinned memory directly, and which go through a pageable temporary on the host.

The rules are those of `copy_requires_temporaries` and `copy_kernel_cuda`, in torch's
aten/src/ATen/native/cuda/Copy.cu.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from fakeaccel._machine.activity import CopyMode
from fakeaccel._machine.tensors import Geometry


def mode_of(source: Geometry, target: Geometry, upload: bool, non_blocking: bool) -> CopyMode:
    """The mode of a copy whose side on the host is pinned."""
    if _is_direct(source, target, upload, non_blocking):
        return CopyMode.ON_THE_STREAM if non_blocking else CopyMode.AT_THE_CALL
    # The host waits for a download into a temporary, and only then writes the target.
    return CopyMode.STAGED if upload else CopyMode.AT_THE_CALL


def _is_direct(source: Geometry, target: Geometry, upload: bool, non_blocking: bool) -> bool:
    same_dtype, same_size = source[0] is target[0], math.prod(source[1]) == math.prod(target[1])
    if same_dtype and _dimensions(source) == _dimensions(target) and _is_dense(sorted(_dimensions(source))):
        return True
    if not (same_dtype or non_blocking):  # a blocking copy converts on the host
        return False
    # A side that is not contiguous gets a temporary, and so does a source that is broadcast.
    return _is_dense(_dimensions(source if upload else target)[::-1]) and (same_size or not upload)


def _dimensions(geometry: Geometry) -> list[tuple[int, int]]:
    """The stride and length of each dimension that has several elements."""
    return [(step, length) for length, step in zip(geometry[1], geometry[2], strict=True) if length != 1]


def _is_dense(dimensions: list[tuple[int, int]]) -> bool:
    """Whether each of these dimensions begins where the one before it ends."""
    expected = 1
    for step, length in dimensions:
        if step != expected:
            return False
        expected *= length
    return True


def result_of(source: Geometry, options: dict[str, Any]) -> Geometry:
    """The geometry of what `to` makes of `source`, where that matters: for a source without gaps."""
    dtype, shape, strides, _ = source
    memory_format = options.get("memory_format")
    if memory_format not in (None, torch.preserve_format):
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            strides = torch.empty(shape, device="meta", memory_format=memory_format).stride()
    return options.get("dtype") or dtype, shape, strides, 0
