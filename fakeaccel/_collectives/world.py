"""c10d's tables of groups, of which every in-process rank has its own.

They are found by thread rather than swapped at each turn, because a thread that a rank has
started, such as the one that uploads a checkpoint, uses them while another rank runs.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from fakeaccel._bridge.dynamo import hide_from_dynamo
from fakeaccel._bridge.guesses import is_top_level_of_import
from fakeaccel._ranks.pending import LOCK
from fakeaccel._ranks.scheduler import Job, Rank, here
from fakeaccel._registry import Changes, Scope, patch

_SCALARS = {"default_pg": None, "group_count": 0}


class Tables(dict[str, Any]):
    """One rank's, as the attributes of c10d's `_World`."""


def _per_rank(name: str, shared: property) -> property:
    def read(world: Any) -> Any:
        if (task := here.task) is None:
            return shared.__get__(world)
        tables = task.rank.context.parts[Tables]
        if name not in tables:
            tables[name] = _SCALARS[name] if name in _SCALARS else type(shared.__get__(world))()
        return tables[name]

    def write(world: Any, value: Any) -> None:
        if task := here.task:
            task.rank.context.parts[Tables][name] = value
        else:
            shared.__set__(world, value)

    return property(hide_from_dynamo(read), hide_from_dynamo(write))


@functools.cache
def _rank_aware(base: type) -> type:
    tables = {
        name: _per_rank(name, value)
        for name, value in vars(base).items()
        if isinstance(value, property) and name != "pg_config_info"  # that one is derived from the others
    }
    return type(base.__name__, (base,), tables)


@hide_from_dynamo
def _default_group(holder: type) -> Any:
    """`group.WORLD`. A module that a rank imports is shared, so to its top level that is None.

    Otherwise `def f(group=group.WORLD)`, as torch has it, would give every rank the importer's group.
    """
    if here.task and is_top_level_of_import(sys._getframe(1)):
        return None
    return torch.distributed.distributed_c10d._world.default_pg


@patch("torch.distributed.distributed_c10d", "c10d has one table of groups for a process.", scope=Scope.JOB)
def groups_of_each_rank(module: Any, change: Changes, job: Job) -> None:
    world = module._world
    change.on_undo(setattr, world, "__class__", type(world))
    world.__class__ = _rank_aware(type(world))  # type: ignore[arg-type]
    change.claim(module, "_world")
    meta = type(module.group)
    change.replace(meta, "WORLD", vars(meta)["WORLD"].getter(_default_group))
    isolate = torch._C._distributed_c10d._set_thread_isolation_mode  # type: ignore[attr-defined]
    isolate(True)
    change.on_undo(isolate, False)
    change.note("whether C++ keeps the names of groups by thread")


def adopt_groups(rank: Rank) -> None:
    """Make a rank's groups known by name on a further thread of it. C++ keeps those names by thread."""
    with LOCK:
        for group, name in (
            list(rank.context.parts[Tables].get("pg_names", {}).items()) if rank.job.unfinished else ()
        ):
            torch._C._distributed_c10d._register_process_group(name, group)


def forget_groups(rank: Rank) -> None:
    with LOCK:
        if rank.job.unfinished:  # after that, the names would be the caller's
            torch._C._distributed_c10d._unregister_all_process_groups()
