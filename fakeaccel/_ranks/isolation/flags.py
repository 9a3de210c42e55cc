"""The switches that torch keeps in C++ for a whole process, and that a `with` block sets for a while."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C

# How to read each, and how to write it.
_FLAGS: list[tuple[Callable[[], Any], Callable[[Any], None]]] = [
    *(
        (getattr(_C, f"_get_{kernel}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{kernel}"))
        for kernel in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    ),
    (lambda: tuple(_C._get_sdp_priority_order()), lambda order: _C._set_sdp_priority_order(list(order))),
    (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
    (_C._get_cudnn_enabled, _C._set_cudnn_enabled),
    (_C._get_cudnn_benchmark, _C._set_cudnn_benchmark),
    (_C._get_cudnn_deterministic, _C._set_cudnn_deterministic),
    (
        lambda: (_C.is_anomaly_enabled(), _C.is_anomaly_check_nan_enabled()),
        lambda pair: _C.set_anomaly_enabled(*pair),
    ),
    (
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda pair: _C._set_deterministic_algorithms(pair[0], warn_only=pair[1]),
    ),
]


@functools.cache
def _interned(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return values


class Flags:
    @property
    def values(self) -> tuple[Any, ...]:
        """All of them. Equal values are one object, so ranks that agree cost no write."""
        return _interned(tuple([read() for read, _ in _FLAGS]))

    @values.setter
    def values(self, values: tuple[Any, ...]) -> None:
        for (_, write), value in zip(_FLAGS, values, strict=True):
            write(value)
