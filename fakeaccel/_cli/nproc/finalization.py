"""Finalizing what a rank's modules hold, as the interpreter does at its exit."""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import sys
import types
import weakref
from typing import Any

import torch

from fakeaccel._cli.nproc.modules import WHEN, Modules, acting_rank
from fakeaccel._ranks.isolation.module_globals import Globals
from fakeaccel._ranks.scheduler import Job, Rank, current_rank
from fakeaccel._registry import Changes, Scope, patch

_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.BufferedReader, io.FileIO)
_IN_MEMORY = (io.StringIO, io.BytesIO)
# These lead to what the ranks share.
_OPAQUE = (types.ModuleType, types.FrameType, logging.Logger, torch.Tensor, torch.library.Library)
_MAX_COLLECTING_RANKS = 32  # a collection for each rank takes time that grows with their square


class _Finalizers(dict[Any, None]):
    """Each `weakref.finalize` that one rank has made and that has not run, oldest first."""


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
    if not _finish_reachable(rank):
        return
    witnesses = [weakref.ref(_Witness(each)) for each in _namespaces(rank)]
    if len(rank.job.ranks) <= _MAX_COLLECTING_RANKS:
        gc.collect()  # it puts each object after those that hold it, and finalizers run in that order
        for name in rank.job.parts[Modules].in_force():
            del sys.modules[name]
        sys.modules["__main__"] = types.ModuleType("__main__")
        module.stdout, module.stderr = module.__stdout__, module.__stderr__
        rank.job.parts[Globals].switch(rank.context, rank.context, keep=True)  # or it would hold the old ones
        gc.collect()
    for reference in witnesses:
        # A library may hold one of its functions, and call it for another rank, so most globals must stay.
        if (witness := reference()) and not rank.helpers():
            for name in reversed(list(witness.namespace)):
                if _has_finalizer(witness.namespace.get(name)):
                    del witness.namespace[name]


@patch("weakref", "A rank's `finalize` callbacks must run at its own exit.", scope=Scope.JOB, when=WHEN)
def finalizers_of_each_rank(module: Any, change: Changes, job: Job) -> None:
    create, call = module.finalize.__init__, module.finalize.__call__

    def __init__(self: object, /, *args: object, **kwargs: object) -> None:
        create(self, *args, **kwargs)
        if rank := acting_rank():
            rank.context.parts[_Finalizers][self] = None

    def __call__(self: object, _: object = None) -> object:
        if rank := current_rank():
            rank.context.parts[_Finalizers].pop(self, None)
        return call(self)

    change.replace(module.finalize, "__init__", __init__)
    change.replace(module.finalize, "__call__", __call__)


@patch("gc", "The collections at each rank's exit would go through all of torch.", scope=Scope.JOB, when=WHEN)
def frozen_heap(module: Any, change: Changes, job: Job) -> None:
    if not module.get_freeze_count():
        change.on_undo(module.unfreeze)
    module.freeze()
    if len(job.ranks) > _MAX_COLLECTING_RANKS:
        change.on_undo(module.collect)  # to order the ranks' objects, which are about to become garbage
    change.note("the objects that the collector looks at")


def _namespaces(rank: Rank) -> list[dict[str, Any]]:
    modules = rank.job.parts[Modules].in_force().values()
    return [vars(each) for each in modules if isinstance(each, types.ModuleType)]


def _finish_reachable(rank: Rank) -> bool:
    """Flush the files that the rank holds, and run its `finalize` callbacks. Says whether more is to do."""
    held = _reachable(_namespaces(rank), [sys.stdout, sys.stderr])
    for finalizer in reversed(list(rank.context.parts[_Finalizers])):
        target = (finalizer.peek() or [None])[0]
        if finalizer.atexit and id(target) in held and not issubclass(type(target), _OPAQUE):
            try:
                finalizer()
            except Exception:
                sys.excepthook(*sys.exc_info())
    for each in (sys.stdout, sys.stderr, *(each for each in held.values() if type(each) in _FILES)):
        _flush(each)
    return any(map(_has_finalizer, held.values()))


def _has_finalizer(value: object) -> bool:
    """For a plain file, a flush does all that matters."""
    return hasattr(type(value), "__del__") and type(value) not in _FILES + _IN_MEMORY


def _flush(file: Any) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        file.flush()


def _reachable(namespaces: list[dict[str, Any]], others: list[object]) -> dict[int, object]:
    """What these hold, by id, other than through a library's modules, classes or functions."""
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
    return seen
