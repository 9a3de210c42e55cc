"""Writing down the calls of torch that some code makes, as straight-line source."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from harness._run.repro.literals import Inexpressible, call_source, source_of, tensor_source
from harness._vendor.sides import involves

_VARIABLE = re.compile(r"(?<![\w.'/+])[tx]\d+\b")
_WRITES = re.compile(r"[^_]_$|^__set|^__i(add|sub|mul|\w+div|mod|pow|and|or|xor|\wshift)__$|backward|_norm")


class _Line(NamedTuple):
    source: str | Inexpressible
    names: frozenset[str]  # the variables that it makes
    reads: frozenset[str]
    writes: bool  # whether it may change what it reads


class Recorder(TorchFunctionMode):
    """Records each call that names the device, or has a tensor of such a call. Others are spelt out."""

    def __init__(self, device_type: str | None) -> None:
        """Without a type, every call is recorded, and any device stands for the one under test."""
        self.device_type = device_type
        self.failed: frozenset[str] | None = None  # the variables of the last call, if it raised
        self.last: tuple[str | Inexpressible, object] = (
            "",
            None,
        )  # the last call that returned, and its result
        self._lines: list[_Line] = []
        self._names: dict[int, tuple[str, torch.Tensor]] = {}  # holding a tensor keeps its id its own

    def name(self, tensor: torch.Tensor, name: str) -> None:
        self._names[id(tensor)] = name, tensor

    def source(self, value: object) -> str:
        return source_of(value, self._variable)

    def lines_for(self, ending: str) -> list[str]:
        """The calls that the variables in `ending` may depend on."""
        needed = set(_VARIABLE.findall(ending)) | (self.failed or set())
        related = self._connected(needed)
        kept = []
        for line in reversed(self._lines):
            last = self.failed is not None and line is self._lines[-1]
            if last or line.names & needed or (line.writes and line.reads & related):
                needed |= line.reads
                kept.append(line)
        return _sources(reversed(kept))

    def everything(self) -> list[str]:
        """All the calls but those that only ask a tensor for its shape or the like."""
        return _sources(line for line in self._lines if line.names or line.writes)

    def last_call(self) -> str:
        """The variables of the last call that made or changed a tensor."""
        line = next((line for line in reversed(self._lines) if line.names or line.writes), None)
        return " ".join(line.names | line.reads) if line else ""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        known = any(id(leaf) in self._names for leaf in tree_leaves((args, kwargs)))
        named = [
            leaf
            for leaf in tree_leaves((args, kwargs))
            if self.device_type != "cpu" or not torch.is_tensor(leaf)
        ]
        if not (known or self.device_type is None or involves(self.device_type, named)):
            return func(*args, **kwargs)
        return self.record(func, args, kwargs)

    def record(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        """Make a call, and write it down."""
        source: str | Inexpressible
        try:
            source = call_source(func, args, kwargs, self._variable)
        except Inexpressible as why:
            source = why
        reads = frozenset(
            self._names[id(leaf)][0] for leaf in _tensors((args, kwargs)) if id(leaf) in self._names
        )
        try:
            result = func(*args, **kwargs)
        except BaseException:
            self._add(source, None, reads, True)
            self.failed = reads
            raise
        name = getattr(func, "__name__", "")
        changes = bool(_WRITES.search(name) or {"out", "inplace"} & {*kwargs})
        self.failed = None
        self._add(source, result, reads, changes)
        self.last = source, result
        return result

    def _add(self, source: str | Inexpressible, result: object, reads: frozenset[str], writes: bool) -> None:
        new = [each for each in _tensors(result) if id(each) not in self._names]
        for each in new:
            self.name(each, f"x{len(self._names)}")
        if isinstance(source, str):
            if new:
                source = f"{self._pattern(result, new)} = {source}"
            if not torch.is_grad_enabled():
                source = f"with torch.no_grad(): {source}"
        names = frozenset(self._names[id(each)][0] for each in new)
        returns_an_argument = len(new) < len(list(_tensors(result)))
        self._lines.append(_Line(source, names, reads, writes or returns_an_argument))

    def _pattern(self, result: object, new: list[torch.Tensor]) -> str:
        if isinstance(result, (tuple, list)):
            return f"[{', '.join(self._pattern(each, new) for each in result)}]"
        return self._names[id(result)][0] if any(result is each for each in new) else "_"

    def _variable(self, value: object) -> str | None:
        if isinstance(value, (torch.device, str)):
            if self.device_type is None:
                return "device" if isinstance(value, torch.device) else None
            return "device" if str(value) in (self.device_type, f"{self.device_type}:0") else None
        if not isinstance(value, torch.Tensor):
            return None
        if id(value) not in self._names:
            self.name(value, name := f"x{len(self._names)}")
            self._lines.append(_Line(_definition(name, value), frozenset([name]), frozenset(), False))
        return self._names[id(value)][0]

    def _connected(self, names: Iterable[str]) -> set[str]:
        """Any of these may share memory, or a graph, with one of `names`."""
        found, size = set(names), -1
        while len(found) > size:
            size = len(found)
            for line in self._lines:
                if (line.names | line.reads) & found:
                    found |= line.names | line.reads
        return found


def _sources(lines: Iterable[_Line]) -> list[str]:
    sources = []
    for line in lines:
        if isinstance(line.source, Inexpressible):
            raise line.source
        sources.append(line.source)
    return sources


def _tensors(tree: object) -> Iterator[torch.Tensor]:
    return (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


def _definition(name: str, tensor: torch.Tensor) -> str | Inexpressible:
    if tensor.device.type != "cpu":
        return Inexpressible("a tensor reached the device by some way other than a call of torch")
    source = tensor_source(tensor)
    if tensor.layout is torch.strided and (not tensor.is_contiguous() or tensor.storage_offset()):
        whole = tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
        geometry = [*tensor.shape], [*tensor.stride()], tensor.storage_offset()
        source = f"{tensor_source(whole)}.as_strided{geometry}"
    return f"{name} = {source}{'.requires_grad_()' * tensor.requires_grad}"
