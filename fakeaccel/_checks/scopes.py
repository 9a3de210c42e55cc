"""Whose an activity is, and whose a context manager of the checks is about."""

from __future__ import annotations

import os
import sys
from collections.abc import Container
from types import FrameType

import torch.distributed as dist

from fakeaccel._bridge.sites import is_user_file
from fakeaccel._machine.memory import Allocator
from fakeaccel._machine.state import local, machine


class Scope:
    """Entered in an in-process rank, it covers that rank. Entered outside, it covers them all."""

    def __init__(self, feature: str) -> None:
        machine.require_installed(f"{feature}()")
        self.context = local.context

    def covers(self, allocator: Allocator) -> bool:
        return self.context.rank is None or allocator.context is self.context


def rank_of(allocator: Allocator) -> int | None:
    """The rank that owns `allocator`: an in-process one, or this process if it is part of a job."""
    rank = allocator.context.rank
    return process_rank() if rank is None and local.context.rank is None else rank


def process_rank() -> int | None:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None


def asked_by(modules: Container[str]) -> bool:
    """Whether one of torch's `modules` stands between the user's line and the caller."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_user_file[frame.f_code.co_filename]:
        if frame.f_globals.get("__name__") in modules:
            return True
        frame = frame.f_back
    return False
