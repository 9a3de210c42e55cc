"""Autocast's cache, in which each weight is cast once for the outermost region."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fakeaccel._bridge.profiling import unrecorded
from fakeaccel._machine.tensors import host_empty
from fakeaccel._ops import library


class _Casts(dict[int, tuple[Tensor, Tensor]]):
    """Each weight with its cast, by the weight's id. Holding the weight keeps the id its own."""


class _Current(threading.local):
    casts: Callable[[], _Casts | None] = staticmethod(lambda: None)


_current = _Current()


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` in autocast's own `dtype`, by the rules of `cached_cast` in torch's autocast_mode.cpp."""
    is_weight = tensor.requires_grad and tensor.is_leaf and not tensor._is_view()
    if not (is_weight and tensor.dtype is torch.float32 and _is_enabled()):
        return tensor.to(dtype)
    casts = _current.casts()
    if casts is None:
        casts = _new_casts()
    if id(tensor) not in casts:
        with torch.enable_grad():  # a use outside no_grad may follow
            casts[id(tensor)] = tensor, tensor.to(dtype)
    return casts[id(tensor)][1]


def _is_enabled() -> bool:
    if torch._C._is_tracing():  # TorchScript would record the anchor, and refuse it as a constant
        return False
    return torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()


def _new_casts() -> _Casts:
    """An empty table that dies when torch clears its own cache, for which it has no hook.

    The table hangs on a CPU weight that only the cast in torch's cache keeps alive.
    """
    casts = _Casts()
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch(), torch.enable_grad(), unrecorded():
        anchor: Any = host_empty((0, 0), dtype=torch.float32)
        operand = host_empty((0, 0), dtype=torch.float32)
        anchor.requires_grad, anchor.casts = True, casts  # torch.func forbids requires_grad_()
        _addmm_under_cpu_autocast()(anchor, operand, operand)  # it saves nothing for a checkpoint to count
    _current.casts = weakref.ref(casts)
    return casts


@functools.cache
def _addmm_under_cpu_autocast() -> Callable[..., Any]:
    return library.kernel_at("addmm", "AutocastCPU")
