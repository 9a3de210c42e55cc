"""Giving each rank a value of its own for a global of a module."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType

from fakeaccel._errors import UsageError
from fakeaccel._machine.parts import Process
from fakeaccel._ranks.isolation.process_state import Isolation, Swap
from fakeaccel._ranks.scheduler import Job
from fakeaccel._registry import Changes

_UNSET = object()


# What a rank can only rebind. A bare `object()` marks "not set yet" by its identity.
_SHARED = (type, FunctionType, ModuleType, enum.Enum)


def _deep_copy(value: object) -> object:
    if type(value) is object or isinstance(value, _SHARED):
        return value
    if (copied := copy.deepcopy(value)) is value and hasattr(value, "__dict__"):
        raise TypeError(f"a copy of this {type(value).__name__} is the same object")
    return copied


@dataclasses.dataclass(frozen=True)
class RankLocal:
    """A global that each rank has for itself. A rank's is made by `factory`, or else is a `copy`."""

    name: str  # as in "package.module:Class.attribute"
    factory: Callable[[], object] | None = None
    copy: Callable[[object], object] | None = _deep_copy  # None passes on the very object
    set_late: bool = False  # whether its module may rightly be without it

    @functools.cached_property
    def module(self) -> str:
        return self.name.partition(":")[0]

    @functools.cached_property
    def path(self) -> list[str]:
        return self.name.partition(":")[2].split(".")

    def holder(self) -> object | None:
        """What has the attribute, if its module is imported and it is there."""
        holder: object = sys.modules.get(self.module)
        for name in self.path[:-1]:
            holder = getattr(holder, name, None)
        return holder if holder is not None and hasattr(holder, self.path[-1]) else None


class Globals(Swap):
    """The values of all the rank-local globals of one job, as lists in the order that they were found."""

    on_error: Callable[[Exception], None]

    def __init__(self) -> None:
        self._holders: list[object] = []
        self._names: list[str] = []
        self._makers: list[Callable[[], object]] = []  # of a process's first value
        self._callers: dict[int, object] = {}  # the caller's value, where that is not made like a rank's
        self._missing: dict[str, RankLocal] = {}
        self._modules = len(sys.modules)  # when it last looked for those
        self._saved: dict[Process, list[object]] = {}

    def add(self, entry: RankLocal, *, in_use: bool = False) -> object | None:
        """Swap a global from now on, or from when it appears. Returns its holder, if it is there.

        One that is `in_use` belongs to the running rank, so the others start from a copy made now.
        """
        if (holder := entry.holder()) is None:
            self._missing[entry.name] = entry
            return None
        self._missing.pop(entry.name, None)
        name = entry.path[-1]
        if name in self._names and any(
            each is holder and other == name for each, other in zip(self._holders, self._names, strict=True)
        ):
            return holder
        self._makers.append(entry.factory or _copier(entry, getattr(holder, name), in_use))
        self._holders.append(holder)
        self._names.append(name)
        return holder

    def add_while_running(self, entry: RankLocal) -> None:
        """Swap an existing global. The running rank gets its own value, and the caller keeps this one."""
        position = len(self._names)
        holder = self.add(entry, in_use=True)
        if len(self._names) > position and entry.factory:
            self._callers[position] = getattr(holder, entry.path[-1])
            setattr(holder, entry.path[-1], entry.factory())

    def switch(self, old: Process, new: Process, keep: bool) -> None:
        if len(sys.modules) != self._modules:
            self._modules = len(sys.modules)
            for entry in list(self._missing.values()):
                self.add(entry, in_use=True)
        current = list(map(getattr, self._holders, self._names, itertools.repeat(_UNSET)))
        self._saved[old] = current
        wanted = self._saved.setdefault(new, [])
        for position in range(len(wanted), len(current)):
            try:
                is_callers = new.rank is None and position in self._callers
                wanted.append(self._callers[position] if is_callers else self._makers[position]())
            except Exception as error:  # between two turns there is no rank to raise it in
                wanted.append(current[position])
                self.on_error(error)
        for position in itertools.compress(itertools.count(), map(operator.is_not, current, wanted)):
            if wanted[position] is _UNSET:
                delattr(self._holders[position], self._names[position])
            else:
                setattr(self._holders[position], self._names[position], wanted[position])


def _copier(entry: RankLocal, value: object, in_use: bool) -> Callable[[], object]:
    if (copy := entry.copy) is None:
        return itertools.repeat(value).__next__

    def make(original: object) -> object:
        try:
            return copy(original)
        except Exception as error:
            raise UsageError(
                f"each rank needs a copy of {entry.name}, which cannot be copied: {error}. "
                "Give rank_local a factory that makes a new one"
            ) from error

    return functools.partial(make, make(value) if in_use else value)


def keep_apart(entries: Iterable[RankLocal], change: Changes, job: Job) -> None:
    """Make `entries` rank-local for one job. This is the body of a patch that is a table of globals."""
    table = job.parts[Globals]
    if table not in (swaps := job.parts[Isolation].swaps):
        table.on_error = job.fail
        swaps.append(table)
    for entry in entries:
        has_gone = table.add(entry) is None and entry.module in sys.modules and not entry.set_late
        if entry.module.startswith("fakeaccel."):  # a property, which its patch explains
            continue
        change.note_target(entry.module)
        if has_gone:
            change.note_gone(entry.name)
        else:
            change.note(entry.name)
