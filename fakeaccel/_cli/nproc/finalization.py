"""Finalizing what a rank's modules hold, as the interpreter does at its exit."""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from fakeaccel._cli.nproc.modules import WHEN, Modules
from fakeaccel._ranks.isolation.module_globals import Globals
from fakeaccel._ranks.scheduler import Job, Rank
from fakeaccel._registry import Changes, Scope, patch

_FILES = (
    io.TextIOWrapper,
    io.BufferedWriter,
    io.BufferedRandom,
    io.BufferedReader,
    io.FileIO,
    io.StringIO,
    io.BytesIO,
)
_OPAQUE = (types.ModuleType, types.FrameType, logging.Logger, torch.Tensor)  # they lead to what ranks share


class _Witness:
    """It lives as long as the namespace that holds it."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        namespace["__witness__"] = self


@patch(
    "sys", "No interpreter exits to flush a rank's files and run its finalizers.", scope=Scope.JOB, when=WHEN
)
def finalize_modules(module: Any, change: Changes, rank: Rank) -> None:
    change.claim(module, "modules", "stdout", "stderr")
    logging.shutdown()
    if not _flush_and_find_finalizers(rank):  # a collection for each of many ranks would take long
        return
    gc.collect()  # it puts each object after those that hold it, and finalizers run in that order
    witnesses = [weakref.ref(_Witness(each)) for each in _namespaces(rank)]
    for name in rank.job.parts[Modules].in_force():
        del sys.modules[name]
    sys.modules["__main__"] = types.ModuleType("__main__")
    module.stdout, module.stderr = module.__stdout__, module.__stderr__
    rank.job.parts[Globals].switch(rank.context, rank.context, keep=True)  # or it would hold the old ones
    gc.collect()
    for reference in witnesses:
        # A library holds one of its functions. Other ranks may call that, so most globals must stay.
        if (witness := reference()) and not rank.helpers():
            for name in list(witness.namespace):
                if hasattr(type(witness.namespace.get(name)), "__del__"):
                    del witness.namespace[name]


@patch("gc", "The collections at each rank's exit would go through all of torch.", scope=Scope.JOB, when=WHEN)
def frozen_heap(module: Any, change: Changes, job: Job) -> None:
    if not module.get_freeze_count():
        change.on_undo(module.unfreeze)
    module.freeze()
    change.note("the objects that the collector looks at")


def _namespaces(rank: Rank) -> list[dict[str, Any]]:
    modules = rank.job.parts[Modules].in_force().values()
    return [vars(each) for each in modules if isinstance(each, types.ModuleType)]


def _flush_and_find_finalizers(rank: Rank) -> bool:
    """Flush the files that the rank holds. Says whether it holds anything else that must be finalized."""
    for stream in (sys.stdout, sys.stderr):
        _flush(stream)
    watched = {id(each.weakref()) for each in list(weakref.finalize._registry.values())}  # type: ignore[attr-defined]
    found = False
    for each in _reachable(_namespaces(rank), [sys.stdout, sys.stderr]):
        if type(each) in _FILES:
            _flush(each)
        elif id(each) in watched or hasattr(type(each), "__del__"):
            found = True
    return found


def _flush(file: Any) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        file.flush()


def _reachable(namespaces: list[dict[str, Any]], others: list[object]) -> Iterable[object]:
    """The objects that these hold, other than through a library's modules, classes or functions."""
    names = {each.get("__name__") for each in namespaces}
    seen: dict[int, object] = {}
    pending = [*namespaces, *others]
    while pending:
        each: Any = pending.pop()
        if id(each) in seen:
            continue
        seen[id(each)], kind = each, type(each)
        if kind is types.FunctionType:
            is_own = each.__globals__.get("__name__") in names
            pending += [each.__closure__, each.__defaults__, each.__kwdefaults__] if is_own else []
        elif issubclass(kind, type):
            pending += vars(each).values() if each.__module__ in names else ()
        elif not issubclass(kind, _OPAQUE) and not str(kind.__module__).startswith("fakeaccel."):
            pending += filter(gc.is_tracked, gc.get_referents(each))
    return seen.values()
