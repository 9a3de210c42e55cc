"""Things that a thread can wait for until another rank acts."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

# Guards every hub and the scheduler: threads that a rank starts run beside the rank with the baton.
LOCK = threading.RLock()


class Pending:
    """Something that is not done yet."""

    __slots__ = ("done", "error", "wakers")

    def __init__(self) -> None:
        self.done = False
        self.error: Exception | None = None
        self.wakers: list[Callable[[], None]] = []

    def finish(self, error: Exception | None = None) -> None:
        """Wake whoever waits. The caller holds `LOCK`."""
        self.done, self.error = True, error
        wakers, self.wakers = self.wakers, []
        for wake in wakers:
            wake()

    def describe(self) -> str:
        """What follows "waits in" in a message."""
        return "a future"

    def absent(self) -> Sequence[int]:
        """The ranks that have yet to act, where that is known."""
        return ()

    def disagreement(self) -> str | None:
        """How the ranks that have acted so far disagree, if they do."""
        return None

    def abandon(self, error: Exception) -> None:
        """Give up on this, because it can never be done. The caller holds `LOCK`."""
        self.finish(error)
