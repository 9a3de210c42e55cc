"""Covering the kernels that a CUDA build of torch has at the device's keys, which would call the driver."""

from __future__ import annotations

import functools
from typing import Any

import torch

from fakeaccel._identity import identity
from fakeaccel._ops import composites, library
from fakeaccel._ops.fallback import refuse

_LAYOUTS = ("", "Sparse", "SparseCsr", "NestedTensor", "Quantized")
_IMPLICIT = "CompositeImplicitAutograd"


def _has(name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)


def _refuse(name: str, /, *args: Any, **kwargs: Any) -> None:
    refuse(library.find_op(name), *args, **kwargs)


def cover() -> None:
    """Give each op that we have no kernel for what it has in a CPU build: torch's composite, or a refusal."""
    for layout in _LAYOUTS:
        key = identity.key(layout)
        spare = f"{layout}PrivateUse1"  # no kernel is there, so torch's table holds the composite
        for name in library.ops_with_kernel(key):
            if (name, key) in library.registered():
                continue
            if not layout and _has(name, _IMPLICIT):
                # With a kernel at the device's key, autograd would use the formula of the fused one.
                composites.register_differentiable(name, functools.partial(composites.decompose, name))
            elif torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"aten::{name}", spare):
                library.register(name, library.kernel_at(name, spare), key)
            else:
                library.register(name, functools.partial(_refuse, name), key)
