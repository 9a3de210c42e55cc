"""The configuration of `logging`, of which each rank has its own.

It is found by thread rather than swapped at each turn: there are hundreds of loggers, and a rank's
threads log while another rank runs.
"""

from __future__ import annotations

import copy
import logging
import weakref
from typing import Any

from fakeaccel._bridge.dynamo import hide_from_dynamo
from fakeaccel._cli.nproc.modules import WHEN, acting_rank
from fakeaccel._ranks.isolation.module_globals import RankLocal, keep_apart
from fakeaccel._ranks.scheduler import Job, current_rank
from fakeaccel._registry import Changes, Scope, patch

_HANDLERS = [
    RankLocal("logging:_handlerList", factory=list),
    RankLocal("logging:_handlers", factory=weakref.WeakValueDictionary),
    RankLocal("logging:_logRecordFactory", copy=None),
    RankLocal("logging:_warnings_showwarning", copy=None),
]


class _Configuration(dict[tuple[object, str], Any]):
    """What one rank has set, by logger and attribute."""


def _configuration(holder: object) -> _Configuration | None:
    """A library that sets up its own loggers as it is imported does so for every rank."""
    rank = current_rank() if holder is logging.root else acting_rank()
    return rank.context.parts[_Configuration] if rank else None


def _per_rank(name: str) -> property:
    def read(holder: object) -> Any:
        own = _configuration(holder)
        if own and (holder, name) in own:
            return own[holder, name]
        if name not in vars(holder):
            raise AttributeError(name)
        value = vars(holder)[name]
        if own is not None and isinstance(value, list | dict):  # it may be changed in place
            value = own[holder, name] = copy.copy(value)
        return value

    def write(holder: object, value: object) -> None:
        if name in vars(holder) and (own := _configuration(holder)) is not None:
            own[holder, name] = value
        else:
            vars(holder)[name] = value

    return property(hide_from_dynamo(read), hide_from_dynamo(write))


@patch(
    "logging", "Only the first `basicConfig` would count, and handlers add up.", scope=Scope.JOB, when=WHEN
)
def logging_of_each_rank(module: Any, change: Changes, job: Job) -> None:
    for name in ("level", "handlers", "filters", "propagate", "disabled", "_cache"):
        change.add(module.Logger, name, _per_rank(name))
    change.add(module.Manager, "_disable", _per_rank("_disable"))
    keep_apart(_HANDLERS, change, job)
    shutdown = module.shutdown

    def shut_down_own(handlerList: list[Any] | None = None) -> None:
        shutdown(module._handlerList if handlerList is None else handlerList)

    change.replace(module, "shutdown", shut_down_own)
