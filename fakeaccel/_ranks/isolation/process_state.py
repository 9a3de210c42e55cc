"""Putting in force, at each turn, what the next rank would own as a process."""

from __future__ import annotations

import abc

from fakeaccel._machine.parts import Process
from fakeaccel._machine.state import machine
from fakeaccel._ranks.scheduler import Rank


class Swap(abc.ABC):
    """One kind of state that a process has only one of. It holds that of those who are not running."""

    @abc.abstractmethod
    def switch(self, old: Process, new: Process, keep: bool) -> None:
        """Put `new`'s state in force. Unless told to `keep` that of `old`, it need not."""


class Isolation:
    """The swaps of one job, which the job's patches add."""

    def __init__(self) -> None:
        self.swaps: list[Swap] = []
        self._caller = machine.context
        self._rank: Rank | None = None  # whose state is in force

    def switch_to(self, rank: Rank | None) -> None:
        """Put in force the state of a rank, or for None that of the job's caller."""
        if rank is self._rank:
            return
        old, self._rank = self._rank, rank
        keep = old is None or not old.ended or bool(old.tasks)
        leaving = self._caller if old is None else old.context
        entering = self._caller if rank is None else rank.context
        for swap in self.swaps:
            swap.switch(leaving, entering, keep)
        machine.context = entering
