"""c10d's tables of groups, of which every in-process rank has its own.

They are found by thread rather than swapped with the baton, because a thread that a rank has
started, such as the one that uploads a checkpoint, uses them while another rank runs.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch

from fakeaccel._ops.library import hide_from_dynamo
from fakeaccel._ranks.pending import LOCK
from fakeaccel._ranks.ranks import Rank, here

_SCALARS = {"default_pg": None, "group_count": 0}


def _per_rank(name: str, shared: property) -> property:
    def read(world: Any) -> Any:
        if (task := here.task) is None:
            return shared.__get__(world)
        tables = task.rank.world
        if name not in tables:
            tables[name] = _SCALARS[name] if name in _SCALARS else type(shared.__get__(world))()
        return tables[name]

    def write(world: Any, value: Any) -> None:
        if task := here.task:
            task.rank.world[name] = value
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
    frame = sys._getframe(1)
    in_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if here.task and not in_function and getattr(frame.f_globals.get("__spec__"), "_initializing", False):
        return None
    return torch.distributed.distributed_c10d._world.default_pg


@contextlib.contextmanager
def per_rank() -> Iterator[None]:
    world = torch.distributed.distributed_c10d._world
    base: Any = type(world)
    isolate = torch._C._distributed_c10d._set_thread_isolation_mode  # type: ignore[attr-defined]
    meta: Any = type(torch.distributed.group)
    default_group = vars(meta)["WORLD"]
    world.__class__, meta.WORLD = _rank_aware(base), default_group.getter(_default_group)
    isolate(True)
    try:
        yield
    finally:
        isolate(False)
        world.__class__, meta.WORLD = base, default_group


def adopt_groups(rank: Rank) -> None:
    """Make a rank's groups known by name on a further thread of it. C++ keeps those names by thread."""
    with LOCK:
        for group, name in list(rank.world.get("pg_names", {}).items()) if rank.job.unfinished else ():
            torch._C._distributed_c10d._register_process_group(name, group)


def forget_groups(rank: Rank) -> None:
    with LOCK:
        if rank.job.unfinished:  # after that, the names would be the caller's
            torch._C._distributed_c10d._unregister_all_process_groups()
