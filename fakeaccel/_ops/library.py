"""Registering Python functions with the dispatcher, for the life of the process."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from fakeaccel._bridge.dynamo import hide_from_dynamo
from fakeaccel._identity import identity


@functools.cache
def of(namespace: str) -> Any:
    """The dispatcher's library for a namespace.

    A `torch.library.Library` would withdraw its kernels while exit handlers can still need them, and
    would forbid users to override one.
    """
    return torch._C._dispatch_library("IMPL", namespace, "")


@functools.cache
def registered() -> set[tuple[str, str]]:
    """Each aten op and key that `register` has been given."""
    return set()


def register(name: str, kernel: Callable[..., Any], key: str | None = None) -> None:
    """Make `kernel` the one for the aten op `name`, as in "add.Tensor", at `key` or else the device's."""
    registered().add((name, key := key or identity.key()))
    of("aten").impl(name, key, hide_from_dynamo(kernel), False)


def register_fallback(kernel: Callable[..., Any], key: str) -> None:
    """Make `kernel`, which is given the op first, the one for every op without another at `key`."""
    of("_").fallback(key, hide_from_dynamo(kernel), False)


def ops_with_kernel(key: str) -> list[str]:
    """The names of the aten ops that have a kernel of their own at `key`."""
    names: list[str] = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


def exists(name: str) -> bool:
    """Whether this torch has the aten op `name`."""
    return torch._C._dispatch_has_kernel(f"aten::{name}")


@functools.cache
def find_op(name: str) -> OpOverload:
    """The op `name`, which is aten's unless it has a namespace, as "torchvision::nms" does."""
    namespace, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    op: OpOverload = getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), overload or "default")
    return op


def by_name(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call, under the names that the op's schema gives them."""
    return {each.name: value for each, value in zip(op._schema.arguments, args, strict=False)} | kwargs


def kernel_at(name: str, key: str) -> Callable[..., Any]:
    """torch's own kernel for the op `name` at `key`, to be called with tensors of any device."""
    packet, _, overload = (name if "::" in name else f"aten::{name}").partition(".")
    handle = torch._C._dispatch_find_schema_or_throw(packet, overload)
    return functools.partial(handle.redispatch_boxed, key_set(key))


@functools.cache
def key_set(key: str) -> torch._C.DispatchKeySet:
    return torch._C.DispatchKeySet(torch._C._dispatch_key_parse(key))
