"""Which names a trace's events can have, so that a count of a misspelt one is not a quiet zero."""

from __future__ import annotations

import torch

from fakeaccel._identity import identity
from fakeaccel._ops import syncs
from fakeaccel._profiles.profile import can_be_kernel

COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "all_gather_coalesced", "all_gather_into_tensor"),
    *("gather", "gather_into_tensor", "scatter", "reduce_scatter", "reduce_scatter_tensor"),
    *("all_to_all", "all_to_all_single", "send", "recv", "barrier", "monitored_barrier"),
)
_FIXED = {
    "copy": ("h2d", "d2h", "d2d"),
    "sync": ("copy", "synchronize", "Stream.synchronize", "Event.synchronize", "barrier"),
    "collective": COLLECTIVES,
    "alloc": ("alloc",),
    "free": ("free",),
}


def can_occur(kind: str, name: str) -> bool:
    """Whether some program has such an event."""
    if kind == "kernel":
        return can_be_kernel(name) or any(
            each.partition("::")[2].partition(".")[0] == name and _is_registered(each)
            for each in torch._C._dispatch_get_all_op_names()
        )
    return name in _FIXED[kind] or (kind == "sync" and (name in COLLECTIVES or syncs.may_wait(name)))


def _is_registered(op: str) -> bool:
    """Whether `op` is a library's own, or has a kernel for the device or for a special layout.

    `matmul` and `linear` are kernels for nested tensors alone. Whoever counts them means dense ones.
    """
    keys = identity.key(), "SparseCPU", "SparseCsrCPU"
    if not op.startswith(("aten::", "quantized::", "_quantized::")) or "nested" in op:
        return True
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op, key) for key in keys)
