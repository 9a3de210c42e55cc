"""Putting a Python function in the place of one of torch's C functions."""

from __future__ import annotations

import ctypes
import gc
import types
from collections.abc import Callable
from typing import Any

import torch

from fakeaccel._ops.library import hide_from_dynamo


class Builtin:
    """Stands in for one of torch's C functions. torch and its users keep tables of those, so this
    is equal to the original, hashes as it does and passes for its type."""

    __slots__ = ("__call__", "__weakref__", "_original")

    def __init__(self, original: Any, replacement: Callable[..., Any]) -> None:
        self._original: Any = original._original if type(original) is Builtin else original
        self.__call__ = hide_from_dynamo(replacement)

    def __getattribute__(self, name: str) -> Any:
        own = name in ("_original", "__call__", "__get__", "__eq__", "__hash__")
        return object.__getattribute__(self, name) if own else getattr(self._original, name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or isinstance(self._original, types.BuiltinFunctionType):
            return self
        return types.MethodType(self, instance)

    def __eq__(self, other: object) -> bool:
        return bool(self._original == (other._original if type(other) is Builtin else other))

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)


def replace(functions: tuple[str, ...], methods: tuple[str, ...], wrap: Callable[[Any], Any]) -> None:
    """Replace these functions of `torch`, and methods of `Tensor`, by what `wrap` makes of each."""
    # C++ names the function to a `__torch_function__` by looking it up on this type, which is
    # immutable from Python. Without the change, `func is torch.zeros` would no longer hold there.
    holder = type(torch._C._VariableFunctions)
    (namespace,) = gc.get_referents(vars(holder))
    for name in functions:
        original = getattr(torch, name)
        if isinstance(original, types.BuiltinFunctionType):
            namespace[name] = replacement = Builtin(original, wrap(original))
            setattr(torch, name, replacement)
            torch.jit._builtins._register_builtin(replacement, f"aten::{name}")
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(holder))
    for name in methods:
        original = getattr(torch.Tensor, name)
        setattr(torch.Tensor, name, Builtin(original, wrap(original)))
