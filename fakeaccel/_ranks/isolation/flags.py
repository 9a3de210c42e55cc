"""The switches that torch keeps in C++ for a whole process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fakeaccel._machine.parts import Process
from fakeaccel._ranks.isolation.process_state import Isolation, Swap
from fakeaccel._ranks.scheduler import Job
from fakeaccel._registry import Changes, Scope, patch

_C: Any = torch._C

# By name: how to read each, and how to write it.
_FLAGS: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    **{
        f"{kernel} attention": (
            getattr(_C, f"_get_{kernel}_sdp_enabled"),
            getattr(_C, f"_set_sdp_use_{kernel}"),
        )
        for kernel in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    },
    "the order of attention's kernels": (
        lambda: tuple(_C._get_sdp_priority_order()),
        lambda order: _C._set_sdp_priority_order(list(order)),
    ),
    **{
        name: (getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}"))
        for name in ("mkldnn_enabled", "cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")
    },
    "anomaly mode": (
        lambda: (_C.is_anomaly_enabled(), _C.is_anomaly_check_nan_enabled()),
        lambda pair: _C.set_anomaly_enabled(*pair),
    ),
    "deterministic algorithms": (
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda pair: _C._set_deterministic_algorithms(pair[0], warn_only=pair[1]),
    ),
    "the default dtype": (torch.get_default_dtype, _C._set_default_dtype),
}


def _read() -> list[object]:
    return [read() for read, _ in _FLAGS.values()]


class _Flags(Swap):
    def __init__(self) -> None:
        self._inherited = _read()
        self._saved: dict[Process, list[object]] = {}

    def switch(self, old: Process, new: Process, keep: bool) -> None:
        current = self._saved[old] = _read()
        if (wanted := self._saved.get(new, self._inherited)) != current:
            for (_, write), before, value in zip(_FLAGS.values(), current, wanted, strict=True):
                if value != before:
                    write(value)


@patch(
    "torch", "torch keeps these switches for a whole process, where each rank sets its own.", scope=Scope.JOB
)
def flags_of_each_rank(module: Any, change: Changes, job: Job) -> None:
    job.parts[Isolation].swaps.append(_Flags())
    for name in _FLAGS:
        change.note(name)
