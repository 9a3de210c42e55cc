"""The custom ops of a script. The dispatcher has each once, and calls the kernels of the calling rank."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._library.utils import RegistrationHandle

import fakeaccel
from fakeaccel._bridge.dynamo import hide_from_dynamo
from fakeaccel._cli.nproc.modules import WHEN, acting_rank
from fakeaccel._ranks.isolation.module_globals import RankLocal, keep_apart
from fakeaccel._ranks.isolation.real_processes import refusal
from fakeaccel._ranks.scheduler import Job, Rank, current_rank
from fakeaccel._registry import Changes, Scope, patch

_PACKAGE = fakeaccel.__path__[0] + os.sep
_Kernel = Callable[..., Any]
_Undo = Callable[[], object]

_TABLES = [
    RankLocal("torch._library.custom_ops:OPDEF_TO_LIB", copy=copy.copy),
    RankLocal("torch.library:_impls", copy=copy.copy),
]


@dataclasses.dataclass
class _Registration:
    """One that torch has, on behalf of all the ranks that have asked for it."""

    values: dict[Rank | None, list[Any]] = dataclasses.field(default_factory=dict)  # the latest is in force
    undo: _Undo = list

    def value(self) -> Any:
        """The calling rank's. One that has none gets another's: a library registers once, at first use."""
        return (self.values.get(current_rank()) or next(iter(self.values.values())))[-1]

    @hide_from_dynamo
    def kernel(self, *args: Any, **kwargs: Any) -> Any:
        return self.value()(*args, **kwargs)


class _Registrations(dict[Hashable, _Registration]):
    def add(self, key: Hashable, rank: Rank, value: object, register: Callable[[_Kernel], _Undo]) -> _Undo:
        """Note a rank's schema or kernel. `register` tells torch, if no rank has yet."""
        entry = self.get(key) or _Registration()
        values = entry.values.setdefault(rank, [])
        values.append(value)
        if key not in self:
            entry.undo = register(entry.kernel)
            self[key] = entry

        def remove() -> None:
            values.remove(value)
            if not values:
                del entry.values[rank]
            if not entry.values:
                self.pop(key).undo()

        return remove

    def has(self, key: Hashable, rank: Rank) -> bool:
        return key in self and rank in self[key].values


class _Library:
    """One rank's stand-in for the C++ half of a `torch.library.Library`."""

    def __init__(
        self, make: Callable[..., Any], rank: Rank, kind: str, namespace: str, *details: Any
    ) -> None:
        self._rank, self._namespace = rank, namespace
        self._table = rank.job.parts[_Registrations]
        self._make = functools.partial(make, "FRAGMENT" if kind == "DEF" else kind, namespace, *details)
        self._rest = self._make()
        self._undo: list[_Undo] = [self._rest.reset]
        if kind == "DEF":
            self._define(namespace, None, lambda _: make(kind, namespace, *details).reset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rest, name)

    def define(self, schema: str, *args: Any) -> str:
        parsed = torch._C.parse_schema(schema)
        name = self._qualified(parsed.name)
        key, signature = (name, parsed.overload_name), str(parsed).partition("(")[2]
        if (
            key in self._table
            and not self._table.has(key, self._rank)
            and self._table[key].value() != signature
        ):
            raise refusal(self._rank, f"in-process ranks share the op {name}, and give it different schemas")
        self._define(key, signature, lambda _: self._call("define", schema, *args))
        return str(parsed.name)

    def impl(self, name: str, dispatch_key: str, function: _Kernel, *args: Any) -> None:
        is_fallthrough = function is torch.library.fallthrough_kernel  # which C++ knows by its identity

        def register(kernel: _Kernel) -> _Undo:
            return self._call("impl", name, dispatch_key, function if is_fallthrough else kernel, *args)

        key = self._qualified(name), dispatch_key, is_fallthrough, args
        self._undo.append(self._table.add(key, self._rank, function, register))

    def register_ad_inplace_or_view_fallback(self, name: str) -> None:
        method = "register_ad_inplace_or_view_fallback"
        key = self._qualified(name), method
        self._undo.append(self._table.add(key, self._rank, None, lambda _: self._call(method, name)))

    def reset(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _define(self, key: Hashable, value: object, register: Callable[[object], _Undo]) -> None:
        if self._table.has(key, self._rank):
            register(None)  # torch refuses a second definition, in its own words
        self._undo.append(self._table.add(key, self._rank, value, register))

    def _call(self, method: str, *args: Any) -> _Undo:
        getattr(library := self._make(), method)(*args)
        return lambda: library.reset()

    def _qualified(self, name: str) -> str:
        return name if "::" in name else f"{self._namespace}::{name}"


class _CustomOps:
    """Stands in for the table in which `register_fake` and the like look up a `custom_op` by its name."""

    def __init__(self, shared: Any) -> None:
        self._shared = shared
        self._own: dict[tuple[Rank | None, str], object] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shared, name)

    def __contains__(self, name: str) -> bool:
        return name in self._shared or (current_rank(), name) in self._own

    def __getitem__(self, name: str) -> object:
        return self._own.get((current_rank(), name)) or self._shared[name]

    def __setitem__(self, name: str, definition: object) -> None:
        self._own[current_rank(), name] = self._shared[name] = definition


@patch(
    "torch.library", "A second definition of an op raises, or frees the first.", scope=Scope.JOB, when=WHEN
)
def operators_of_each_rank(module: Any, change: Changes, job: Job) -> None:
    make, table = torch._C._dispatch_library, job.parts[_Registrations]
    fakes, rules = (
        torch._library.fake_impl.FakeImplHolder,
        torch._library.simple_registry.GenericTorchDispatchRuleHolder,
    )
    register_fake, register_rule = fakes.register, rules.register

    def dispatch_library(
        kind: str, namespace: str, dispatch_key: str, file: str = "", line: int = 0
    ) -> object:
        if (rank := acting_rank()) is None or file.startswith(_PACKAGE):
            return make(kind, namespace, dispatch_key, file, line)
        return _Library(make, rank, kind, namespace, dispatch_key, file, line)

    def add_fake(holder: Any, function: _Kernel, source: str, lib: Any, **options: Any) -> object:
        key = holder.qualname, "fake"
        if (rank := acting_rank()) is None:
            return register_fake(holder, function, source, lib, **options)
        return RegistrationHandle(
            table.add(
                key,
                rank,
                function,
                lambda kernel: register_fake(holder, kernel, source, lib, **options).destroy,
            )
        )

    def add_rule(holder: Any, kind: type, function: _Kernel) -> object:
        key = holder.qualname, kind
        if (rank := acting_rank()) is None or table.has(key, rank):
            return register_rule(holder, kind, function)
        return RegistrationHandle(
            table.add(key, rank, function, lambda kernel: register_rule(holder, kind, kernel).destroy)
        )

    custom_ops = torch._library.custom_ops
    keep_apart(_TABLES, change, job)
    change.replace(torch._C, "_dispatch_library", dispatch_library)
    change.replace(custom_ops, "OPDEFS", _CustomOps(custom_ops.OPDEFS))
    change.replace(fakes, "register", add_fake)
    change.replace(rules, "register", add_rule)
