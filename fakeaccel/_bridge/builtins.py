"""Putting a Python function in the place of one of torch's C functions."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch

from fakeaccel._bridge.dynamo import hide_from_dynamo
from fakeaccel._bridge.layouts import set_type_attributes
from fakeaccel._registry import Changes


class Builtin:
    """Stands in for a C function. torch and its users keep tables of those, so this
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


def replace(
    change: Changes, functions: tuple[str, ...], methods: tuple[str, ...], wrap: Callable[[Any], Any]
) -> None:
    """Replace these functions of `torch`, and methods of `Tensor`, by what `wrap` makes of each."""
    # C++ names the function to a `__torch_function__` by looking it up on this type, which is
    # immutable from Python. Without the change, `func is torch.zeros` would no longer hold there.
    holder = type(torch._C._VariableFunctions)
    originals = {name: getattr(torch, name) for name in functions}
    replacements = {
        name: Builtin(original, wrap(original))
        for name, original in originals.items()
        if isinstance(original, types.BuiltinFunctionType)
    }
    set_type_attributes(holder, replacements)
    change.claim(holder, *replacements)
    for name, replacement in replacements.items():
        change.replace(torch, name, replacement)
        torch.jit._builtins._register_builtin(replacement, f"aten::{name}")
    change.claim(torch.jit._builtins, "_builtin_table", "_builtin_ops")
    for name in methods:
        original = getattr(torch.Tensor, name)
        change.replace(torch.Tensor, name, Builtin(original, wrap(original)))
