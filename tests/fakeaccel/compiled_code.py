"""What nvcc would have built, made without a compiler."""

import importlib.util
from pathlib import Path

import markupsafe._speedups
import torch

_libraries = []


def compiled_op(schema, **kernels):
    """An op whose kernels the dispatcher takes for C++, by the names of their files."""
    namespace, _, signature = schema.partition("::")
    name = signature.partition("(")[0]
    _libraries.append(library := torch._C._dispatch_library("FRAGMENT", namespace, "", "/src/ops.cpp", 1))
    library.define(signature)
    for key, kernel in kernels.items():
        library.impl(name, key, kernel, False)
    return getattr(getattr(torch.ops, namespace), name)


def driver(*args):
    raise RuntimeError("CUDA error: CUDA driver version is insufficient for CUDA runtime version")


def import_extension(folder, old, new):
    """Import a copy of a small extension module that torch depends on, with another name in one of its tables."""
    source = Path(markupsafe._speedups.__file__)
    contents = source.read_bytes()
    assert len(old) == len(new) and old in contents
    (path := Path(folder, source.name)).write_bytes(contents.replace(old, new))
    spec = importlib.util.spec_from_file_location("_speedups", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
