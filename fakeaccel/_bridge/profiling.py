"""Keeping the work that the fake does on the CPU out of `torch.profiler`'s record."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch.autograd import profiler


class _Scope(threading.local):
    entered = False


_scope = _Scope()


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    if _scope.entered or not profiler._is_profiler_enabled:
        yield
        return
    _scope.entered = True
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)
        _scope.entered = False
