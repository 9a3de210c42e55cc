"""The settings of Python and torch that a script makes for its whole process, some of them only once."""

from __future__ import annotations

import copy
import multiprocessing.forkserver
import operator
from typing import Any

from fakeaccel._cli.nproc.modules import WHEN, acting_rank
from fakeaccel._ranks.isolation.module_globals import RankLocal, keep_apart
from fakeaccel._ranks.scheduler import Job, Rank, current_rank
from fakeaccel._registry import Changes, Scope, patch

_INHERITED = [
    *("sys:stdin", "sys:__stdout__", "sys:__stderr__", "sys:breakpointhook", "sys:unraisablehook"),
    *("threading:excepthook", "tempfile:tempdir"),
    "multiprocessing.context:_default_context._actual_context",  # the start method
    "torch.multiprocessing:_sharing_strategy",
]
_GLOBALS = [
    *(RankLocal(name, copy=None) for name in _INHERITED),
    RankLocal("torch._tensor_str:PRINT_OPTS.__dict__", copy=copy.copy),
    # A fork server gives its children the environment of whoever started it.
    RankLocal(
        "multiprocessing.forkserver:_forkserver.__dict__",
        factory=lambda: vars(multiprocessing.forkserver.ForkServer()),
    ),
]


@patch("sys", "A process has one start method, fork server and set of hooks.", scope=Scope.JOB, when=WHEN)
def script_globals(module: Any, change: Changes, job: Job) -> None:
    keep_apart(_GLOBALS, change, job)


class Filters(dict[Rank, list[Any]]):
    """The list of warning filters with which each rank starts."""


@patch("warnings", "`filterwarnings` changes a list that ranks inherit.", scope=Scope.JOB, when=WHEN)
def filters_of_each_rank(module: Any, change: Changes, job: Job) -> None:
    lists, add_filter = job.parts[Filters], module._add_filter
    lists.update({rank: list(module.filters) for rank in job.ranks})

    def add_for_all_at_import(*item: object, append: bool) -> None:
        add_filter(*item, append=append)
        if (rank := current_rank()) and module.filters is lists.get(rank) and acting_rank() is None:
            for filters in lists.values():
                if item not in filters:
                    filters.insert(len(filters) if append else 0, item)

    change.replace(module, "_add_filter", add_for_all_at_import)


@patch("torch", "A process may set its number of inter-op threads only once.", scope=Scope.JOB, when=WHEN)
def interop_threads_of_each_rank(module: Any, change: Changes, job: Job) -> None:
    """The pool keeps its size, which changes only the speed."""
    get_count, set_count = module.get_num_interop_threads, module.set_num_interop_threads
    counts: dict[Rank | None, int] = {}

    def set_num_interop_threads(count: int, /) -> None:
        if (rank := current_rank()) is None or operator.index(count) < 1:
            set_count(count)
        elif rank in counts:
            raise RuntimeError(
                "Error: cannot set number of interop threads after parallel work has started "
                "or set_num_interop_threads called"
            )
        else:
            counts[rank] = count

    change.replace(module, "set_num_interop_threads", set_num_interop_threads)
    change.replace(module, "get_num_interop_threads", lambda: counts.get(current_rank()) or get_count())
