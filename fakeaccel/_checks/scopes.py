"""Whose an activity is, and whose a context manager of the checks is about."""

from __future__ import annotations

import os
import threading

import torch.distributed as dist

from fakeaccel._machine.allocator import Allocator
from fakeaccel._machine.state import local, machine


class Scope:
    """Entered in an in-process rank, it covers that rank. Entered outside, it covers them all."""

    def __init__(self, feature: str) -> None:
        machine.require_installed(f"{feature}()")
        self.context = local.context

    def covers(self, allocator: Allocator) -> bool:
        return self.context.rank is None or allocator.process is self.context


class ThreadScope(Scope):
    """Of the threads of its own rank, it covers the one that entered it and those that start later."""

    def __init__(self, feature: str) -> None:
        super().__init__(feature)
        self._bystanders = set(threading.enumerate()) - {threading.current_thread()}

    def covers_caller(self) -> bool:
        if local.context is self.context:
            return threading.current_thread() not in self._bystanders
        return self.context.rank is None


def own_rank() -> int | None:
    """The rank of the calling thread, whether that is an in-process one or a process."""
    return process_rank() if local.context.rank is None else local.context.rank


def rank_of(allocator: Allocator) -> int | None:
    """The rank that owns `allocator`: an in-process one, or this process if it is part of a job."""
    rank = allocator.process.rank
    return process_rank() if rank is None and local.context.rank is None else rank


def process_rank() -> int | None:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None
