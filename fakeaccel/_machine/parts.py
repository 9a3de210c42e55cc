"""The place where a feature keeps its state, so that the machine, a process or a job owns it."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

_T = TypeVar("_T")

if TYPE_CHECKING:

    class Parts:
        def __getitem__(self, kind: type[_T]) -> _T: ...
        def get(self, kind: type[_T]) -> _T | None: ...
        def clear(self) -> None: ...

else:

    class Parts(dict):
        """One instance of each class that it is asked for, made at the first asking."""

        def __missing__(self, kind):
            return self.setdefault(kind, kind())


class Process:
    """Who owns streams and memory: the main program, or an in-process rank."""

    def __init__(self, rank: int | None, node: int) -> None:
        self.rank = rank
        self.node = node
        self.parts = Parts()
