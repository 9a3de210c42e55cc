"""`rank_local`, with which users add to the globals that each rank has for itself."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Callable
from typing import Any

from fakeaccel._machine.state import machine
from fakeaccel._ranks.isolation.module_globals import Globals, RankLocal, keep_apart
from fakeaccel._ranks.pending import LOCK
from fakeaccel._ranks.scheduler import Job, current_rank
from fakeaccel._registry import Changes, Scope, patch, registry
from fakeaccel._settings import SettingsError

_DOTTED = r"[^\W\d]\w*(\.[^\W\d]\w*)*"


class _Declared(dict[str, RankLocal]):
    """The user's rank-local globals, by name."""


def rank_local(name: str, *, factory: Callable[[], object] | None = None) -> None:
    """Give each in-process rank its own value of a module's global, as a process would have.

    Use it for a library that keeps a rank's number, group or state in a global. Each rank starts with a
    deep copy of the value, and the caller of `spawn` gets its own back afterwards. It holds for every
    later job, and for the running one. The module is not imported for it.

        fakeaccel.rank_local("mylibrary.comm:_default_group")
        fakeaccel.rank_local("mylibrary.state:State.cache", factory=dict)

    Args:
        name: "module:attribute". The attribute may be that of a class or another object in the module.
        factory: makes each rank's first value, in place of the copy. It sees that rank's `os.environ`.
    """
    if not isinstance(name, str) or not re.fullmatch(f"{_DOTTED}:{_DOTTED}", name):
        raise SettingsError(f"rank_local takes 'module:attribute', such as 'json:decoder', not {name!r}")
    if factory is not None and not callable(factory):
        raise TypeError(f"factory must be callable, not {factory!r}")
    entry = RankLocal(name, factory)
    if not _can_import(entry.module):
        raise SettingsError(f"rank_local({name!r}): there is no module named {entry.module!r}")
    registry.imports.after_import(entry.module, functools.partial(_declare, entry))


def _declare(entry: RankLocal) -> None:
    if entry.holder() is None:
        missing = ".".join(entry.path)
        raise SettingsError(f"rank_local({entry.name!r}): {entry.module} has no attribute {missing!r}")
    if rank := current_rank():
        with LOCK:
            rank.job.parts[Globals].add_while_running(entry)
    machine.parts[_Declared][entry.name] = entry


def _can_import(module: str) -> bool:
    """Whether the module is there. `importlib.util.find_spec` would import its packages to find out."""
    if module in sys.modules:
        return True
    package = module.rpartition(".")[0]
    if not package or package in sys.modules:
        return importlib.util.find_spec(module) is not None
    top, *names = module.split(".")
    spec = importlib.util.find_spec(top)
    for name in names:
        folders = list(spec.submodule_search_locations or ()) if spec else []
        spec = importlib.machinery.PathFinder.find_spec(name, folders)
    return spec is not None


@patch("sys", "Ranks share imported modules, and `rank_local` names what they must not.", scope=Scope.JOB)
def users_globals(module: Any, change: Changes, job: Job) -> None:
    keep_apart(list(machine.parts[_Declared].values()), change, job)
