"""Keeping other libraries' compiled CUDA code from the driver."""

from __future__ import annotations

import functools
import importlib.machinery
import os
import re
import struct
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree

from fakeaccel._errors import UnsupportedError
from fakeaccel._ops import extensions
from fakeaccel._patches.cuda.refusals import COMPILED, refusal
from fakeaccel._registry import Changes, patch

_MISSING_LIBRARY = re.compile(
    r"lib(c10_cuda|torch_cuda|cu(da|dart|blas|blasLt|sparse|dnn)|nvrtc|nccl)\.so\S*:"
)


class UnsupportedImportError(UnsupportedError, ImportError):
    """Libraries catch an `ImportError`, and go on without the extension."""


@patch("torch._ops", "A library that is loaded later brings CUDA kernels of its own.", only="CUDA")
def cuda_extension_ops(module: Any, change: Changes) -> None:
    load, look_up = module._Ops.load_library, module._get_packet

    @functools.wraps(load)
    def load_library(self: Any, path: Any) -> None:
        load(self, path)
        extensions.cover()

    def _get_packet(name: str, op_module: str) -> Any:  # however its library was loaded
        op, overloads = look_up(name, op_module)
        if op is not None and not name.startswith("aten::"):
            extensions.cover_if_new(name, overloads)
        return op, overloads

    change.replace(module._Ops, "load_library", load_library)
    change.replace(module, "_get_packet", _get_packet)
    extensions.cover()
    change.note("the compiled CUDA kernels of ops outside aten")


def _has_gpu_code(path: str) -> bool:
    """Whether an ELF file has the section in which nvcc puts kernels."""
    try:
        with open(path, "rb") as file:
            table, entry_size, names = struct.unpack("<40xQ10xH2xH", file.read(64))
            file.seek(table + names * entry_size)
            offset, size = struct.unpack("<24xQQ", file.read(40))
            file.seek(offset)
            return b".nv_fatbin\0" in file.read(min(size, 2**20))
    except (OSError, OverflowError, ValueError, struct.error):
        return False


def _for_the_cpu_only(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    refuse = refusal(name, COMPILED)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if any(
            isinstance(each, torch.Tensor) and each.is_cuda for each in pytree.tree_leaves((args, kwargs))
        ):
            refuse()
        return function(*args, **kwargs)

    return call


def _guard_functions(module: types.ModuleType) -> None:
    for name, value in list(vars(module).items()):
        if isinstance(value, types.BuiltinFunctionType):
            setattr(module, name, _for_the_cpu_only(value, f"{module.__name__}.{name}"))
        elif isinstance(value, types.ModuleType) and value.__name__.startswith(f"{module.__name__}."):
            _guard_functions(value)


@patch("importlib.machinery", "An extension module, such as flash-attn's, calls the driver.", only="CUDA")
def cuda_extension_modules(module: Any, change: Changes) -> None:
    loader = importlib.machinery.ExtensionFileLoader
    create, execute = loader.create_module, loader.exec_module

    def create_module(self: Any, spec: Any) -> Any:
        try:
            return create(self, spec)
        except ImportError as error:
            if not _MISSING_LIBRARY.match(str(error)):
                raise
        raise UnsupportedImportError(f"{spec.name} is not supported: {COMPILED}")

    def exec_module(self: Any, extension: types.ModuleType) -> None:
        execute(self, extension)
        if _has_gpu_code(self.path):
            _guard_functions(extension)

    change.replace(loader, "create_module", create_module)
    change.replace(loader, "exec_module", exec_module)
    for each in list(sys.modules.values()):
        own = vars(each).get("__loader__") if type(each) is types.ModuleType else None
        if isinstance(own, loader) and _has_gpu_code(own.path):
            _guard_functions(each)
    change.note("the functions of extension modules that hold CUDA kernels")


@patch("torch.utils.cpp_extension", "It would look for nvcc, to build what cannot run.", only="CUDA")
def cuda_extension_builds(module: Any, change: Changes) -> None:
    original = module._jit_compile

    @functools.wraps(original)
    def _jit_compile(name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        paths = [sources] if isinstance(sources, str | os.PathLike) else sources
        if kwargs.get("with_cuda") or any(map(module._is_cuda_file, paths)):
            refusal(f"The CUDA extension {name!r}", COMPILED)()
        return original(name, sources, *args, **kwargs)

    change.replace(module, "_jit_compile", _jit_compile)


@patch("torch.cuda._utils", "It and the jiterator would load NVRTC and the driver.", only="CUDA")
def cuda_runtime_compiler(module: Any, change: Changes) -> None:
    for name in ("_nvrtc_compile", "_cuda_load_module"):
        change.replace(module, name, refusal(f"NVRTC (torch.cuda._utils.{name})", COMPILED))
    jitted = torch.cuda.jiterator._JittedFunction
    change.replace(jitted, "__call__", lambda self, *args, **kwargs: _refuse_jiterator(self.kernel_name))


def _refuse_jiterator(name: str) -> NoReturn:
    refusal(f"The jiterator kernel `{name}`", COMPILED)()
