"""Where the layers above take part in the life of a job's ranks and threads.

A patch with the scope of a job is the hook for the job's own start and end, and adds these.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fakeaccel._ranks.scheduler import Rank


class Hook:
    """Override what is needed. All but the last are called on the thread in question."""

    def rank_started(self, rank: Rank) -> None:
        """Before the rank's function runs."""

    def rank_returned(self, rank: Rank) -> None:
        """After it has returned. This may wait for other ranks, and raise."""

    def rank_failed(self, rank: Rank, error: Exception) -> None:
        """After it has raised."""

    def rank_ended(self, rank: Rank) -> None:
        """Last, however it went."""

    def thread_started(self, rank: Rank) -> None:
        """Before a further thread of the rank runs."""

    def thread_ended(self, rank: Rank) -> None:
        """After it has."""

    def rank_released(self, rank: Rank) -> None:
        """Once the whole job is over, on the thread of its caller."""


class Hooks(list[Hook]):
    """Those of one job."""

    @contextlib.contextmanager
    def thread(self, rank: Rank) -> Iterator[None]:
        for hook in self:
            hook.thread_started(rank)
        try:
            yield
        finally:
            for hook in self:
                hook.thread_ended(rank)
