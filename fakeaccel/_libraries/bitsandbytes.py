"""bitsandbytes, whose kernels for CUDA are Python that calls a compiled library with addresses."""

from __future__ import annotations

from typing import Any

import torch

from fakeaccel._ops import extensions
from fakeaccel._patches.cuda.refusals import COMPILED, refusal
from fakeaccel._registry import Changes, patch


@patch("bitsandbytes.cuda_specs", "It would load its library for CUDA, which exits on an error.", only="CUDA")
def bitsandbytes_build(module: Any, change: Changes) -> None:
    change.replace(module, "get_cuda_specs", lambda: None)


@patch("bitsandbytes", "Its ops need the kernels that it has for other devices.", only="CUDA")
def bitsandbytes_kernels(module: Any, change: Changes) -> None:
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        if name.startswith("bitsandbytes::"):
            # Some of its CPU kernels want weights in a layout of their own.
            extensions.replace_kernel(name, prefer_composite=True)
    change.note("the CUDA kernels of bitsandbytes' ops")
    library = module.cextension.BNBNativeLibrary
    original = library.__getattr__

    def __getattr__(self: Any, name: str) -> Any:
        if name.startswith("_") or hasattr(self._lib, name):
            return original(self, name)
        return refusal(f"bitsandbytes' `{name}`", COMPILED)

    change.replace(library, "__getattr__", __getattr__)
