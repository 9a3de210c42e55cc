"""torch's profiler, of which a process has one. Two sessions at once crash the interpreter."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from fakeaccel._machine.state import machine
from fakeaccel._ranks.isolation.real_processes import refusal
from fakeaccel._ranks.scheduler import Rank, current_rank
from fakeaccel._registry import Changes, Scope, patch


class _Sessions(dict[Rank | None, Any]):
    """At most one, of a rank or of the caller."""


def claim(session: Any) -> None:
    """Let this thread's rank use the profiler, unless another has it."""
    rank = current_rank()
    for owner in machine.parts[_Sessions].keys() - {rank}:
        who = "the caller of spawn" if owner is None else f"rank {owner.number}"
        reason = f"in-process ranks share one torch profiler, and {who} is using it"
        raise refusal(rank, reason, "Profile on one rank only, use fakeaccel.trace()")
    machine.parts[_Sessions][rank] = session


def release() -> None:
    if not torch._C._autograd._profiler_enabled():
        machine.parts[_Sessions].pop(current_rank(), None)


def session_of(rank: Rank | None) -> object:
    return machine.parts[_Sessions].get(rank)


def stop_abandoned(rank: Rank | None) -> None:
    """End, on its own thread, a session that a rank has left running. With None, it is a test that has."""
    if (session := session_of(rank)) is not None:
        abandoned_profiler.apply(session)
        del machine.parts[_Sessions][rank]


@patch(
    "torch.autograd.profiler",
    "A session that a rank leaves running would outlive it, and crash the next one.",
    scope=Scope.JOB,
    when="as a rank ends",
)
def abandoned_profiler(module: Any, change: Changes, session: Any) -> None:
    with contextlib.suppress(RuntimeError):
        if not torch._C._autograd._profiler_enabled():  # it was warming up
            session._start_trace()
        torch._C._autograd._disable_profiler()
    module._run_on_profiler_stop()
    change.claim(module, "_is_profiler_enabled")
