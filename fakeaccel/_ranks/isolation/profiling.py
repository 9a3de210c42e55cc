"""torch's profiler, of which a process has one. Two sessions at once crash the interpreter."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from fakeaccel._bridge.sites import describe, user_site
from fakeaccel._errors import UnsupportedError
from fakeaccel._ranks.ranks import Rank, current_rank

_sessions: dict[Rank | None, Any] = {}  # at most one, of a rank or of the caller


def claim(session: Any) -> None:
    """Let this thread's rank use the profiler, unless another has it."""
    rank = current_rank()
    for owner in _sessions.keys() - {rank}:
        who = "the caller of spawn" if owner is None else f"rank {owner.number}"
        raise UnsupportedError(
            f"in-process ranks share one torch profiler, and {who} is using it.\n"
            f"  at {describe(user_site())}\n"
            "Profile on one rank only, use fakeaccel.trace(), or run real processes with torchrun."
        )
    _sessions[rank] = session


def release() -> None:
    if not torch._C._autograd._profiler_enabled():
        _sessions.pop(current_rank(), None)


def stop_abandoned(rank: Rank) -> None:
    """End, on the rank's own thread, a session that the exit of its process would have ended."""
    if (session := _sessions.get(rank)) is None:
        return
    with contextlib.suppress(RuntimeError):
        if not torch._C._autograd._profiler_enabled():  # it was warming up
            session._start_trace()
        torch._C._autograd._disable_profiler()
    torch.autograd.profiler._run_on_profiler_stop()
    del _sessions[rank]
