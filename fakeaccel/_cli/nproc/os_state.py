"""What the operating system keeps for each process: its directory, umask, standard streams and children."""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import Any

import torch

from fakeaccel._cli.nproc.modules import WHEN
from fakeaccel._machine.parts import Process
from fakeaccel._ranks.isolation.process_state import Isolation, Swap
from fakeaccel._ranks.scheduler import Job, Rank, current_rank
from fakeaccel._registry import Changes, Scope, patch


class _Directories(Swap):
    def __init__(self) -> None:
        self._first = os.getcwd()
        self._saved: dict[Process, str] = {}

    def switch(self, old: Process, new: Process, keep: bool) -> None:
        with contextlib.suppress(OSError):  # a rank may have removed its directory
            self._saved[old] = os.getcwd()
        with contextlib.suppress(OSError):
            os.chdir(self._saved.get(new, self._first))


class _Umasks(Swap):
    def __init__(self) -> None:
        self._first = os.umask(0o077)
        os.umask(self._first)
        self._saved: dict[Process, int] = {}

    def switch(self, old: Process, new: Process, keep: bool) -> None:
        self._saved[old] = os.umask(self._saved.get(new, self._first))


class _Descriptor(Swap):
    """One standard descriptor, which a rank may redirect or close."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._first, self._first_file = os.dup(number), _file_of(number)
        self._saved: dict[Process, int | None] = {}  # a copy, for each rank that has changed it

    def switch(self, old: Process, new: Process, keep: bool) -> None:
        if (file := _file_of(self._number)) != self._first_file:
            self._saved[old] = os.dup(self._number) if file and keep else None
            os.dup2(self._first, self._number)
        if new in self._saved:
            if (copy := self._saved.pop(new)) is None:
                os.close(self._number)
            else:
                os.dup2(copy, self._number)
                os.close(copy)

    def close(self) -> None:
        for copy in (self._first, *self._saved.values()):
            if copy is not None:
                os.close(copy)


def _file_of(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


@patch("os", "A rank's `chdir`, `umask` or `dup2` would hold for all.", scope=Scope.JOB, when=WHEN)
def os_state_of_each_rank(module: Any, change: Changes, job: Job) -> None:
    descriptors = [_Descriptor(number) for number in range(3) if _file_of(number)]
    job.parts[Isolation].swaps += [_Directories(), _Umasks(), *descriptors]
    for each in descriptors:
        change.on_undo(each.close)
    change.note("the working directory, the umask and descriptors 0 to 2")


@patch("multiprocessing", "A rank that ends its children would end those of all.", scope=Scope.JOB, when=WHEN)
def children_of_each_rank(module: Any, change: Changes, job: Job) -> None:
    start, active = module.process.BaseProcess.start, module.active_children
    parents: weakref.WeakKeyDictionary[object, Rank | None] = weakref.WeakKeyDictionary()

    def start_as_own(process: object) -> None:
        parents[process] = current_rank()
        start(process)

    def active_children() -> list[object]:
        return [each for each in active() if current_rank() in (None, parents.get(each))]

    change.replace(module.process.BaseProcess, "start", start_as_own)
    for holder in (module, torch.multiprocessing):
        change.replace(holder, "active_children", active_children)
