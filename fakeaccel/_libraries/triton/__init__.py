"""Triton's kernels, run by its interpreter. Triton is imported only where the program imports it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from fakeaccel._bridge.dynamo import hide_from_dynamo
from fakeaccel._libraries.triton import arithmetic
from fakeaccel._libraries.triton.interpreter import Interpreter
from fakeaccel._module.cuda.properties import properties_of
from fakeaccel._patches.cuda.refusals import refusal
from fakeaccel._registry import Changes, patch

_UNCOMPILED = "Triton's interpreter runs the kernels here, and nothing is compiled"


class _Uncompiled:
    """What a launch returns, in the place of the compiled kernel."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        refusal(f"A Triton kernel's `{name}`", _UNCOMPILED)()


class _DriverUtilities:
    """The real ones are compiled from C at their first use, against the driver."""

    def get_device_properties(self, index: int) -> dict[str, int]:
        properties = properties_of(index)
        return {
            "max_shared_mem": properties.shared_memory_per_block_optin,
            "max_num_regs": properties.regs_per_multiprocessor,
            "multiprocessor_count": properties.multi_processor_count,
            "warpSize": properties.warp_size,
        }

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        return refusal(f"Triton's `driver.active.utils.{name}`", _UNCOMPILED)


@patch("triton", "Triton asks NVIDIA's driver about the GPU.", only="CUDA")
def triton_driver(module: Any, change: Changes) -> None:
    nvidia = importlib.import_module("triton.backends.nvidia.driver")
    change.replace(nvidia, "CudaUtils", _DriverUtilities)
    change.replace(nvidia, "CudaLauncher", refusal("Launching the result of triton.compile", _UNCOMPILED))
    change.replace(nvidia.CudaDriver, "is_active", staticmethod(lambda: True))
    # A benchmark fills 256 MB before each call, to empty a cache that is not there.
    change.replace(nvidia.CudaDriver, "get_empty_cache_for_benchmark", lambda self: torch.empty(0))


@patch("triton", "The autotuner would time every configuration, and keep the times on disk.", only="CUDA")
def triton_autotuner(module: Any, change: Changes) -> None:
    """All take equally long, so the first is chosen on every run."""
    tuner = module.runtime.Autotuner
    change.replace(tuner, "_bench", lambda *args, **kwargs: [1.0, 1.0, 1.0])
    change.replace(tuner, "check_disk_cache", lambda self, key, configs, benchmark: benchmark())


@patch("triton", "A launch would compile the kernel for a GPU, and hand it to the driver.", only="CUDA")
def triton_kernels(module: Any, change: Changes) -> None:
    """Under TRITON_INTERPRET, kernels would be of another class, which torch.compile does not know."""

    @functools.cache  # at the first launch, as torch imports Triton in programs that have no kernel
    def interpreter() -> Interpreter:
        return Interpreter(module, importlib.import_module("triton.runtime.interpreter"))

    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> _Uncompiled:
        if getattr(kernel, "is_gluon", bool)():
            refusal(f"The Gluon kernel `{kernel.fn.__name__}`", "Triton cannot interpret it")()
        if not warmup:
            interpreter().launch(kernel, grid, args, kwargs)
        return _Uncompiled()

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not interpreter().is_running():
            return outside_a_kernel(function, *args, **kwargs)
        return interpreter().call(function, args, kwargs)

    outside_a_kernel = module.JITFunction.__call__
    change.replace(module.JITFunction, "run", hide_from_dynamo(run))
    change.replace(module.JITFunction, "__call__", call)

    def interpreted(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            if not interpreter().is_running():
                return original(*args, **kwargs)
            return arithmetic.libdevice(interpreter().module, original.__name__, args)

        return function

    for path in ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice"):
        library = importlib.import_module(path)
        for name, value in list(vars(library).items()):
            if callable(value) and value.__module__ == path:
                setattr(library, name, interpreted(value))
        change.note(f"the functions of {path}")
