"""Changing what Python prints for an exception."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import TracebackType


def entries_of(error: BaseException) -> list[TracebackType]:
    """The entries of its traceback, from the outermost."""
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def path_of(entry: TracebackType) -> str:
    return entry.tb_frame.f_code.co_filename


def keep(error: BaseException, entries: Iterable[TracebackType]) -> None:
    """Leave `error` with a traceback of these entries alone."""
    kept = None
    for entry in reversed(list(entries)):
        kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept


def family_of(error: BaseException) -> Iterator[BaseException]:
    """`error` and those that Python prints with it: causes, contexts, and the members of a group."""
    seen: set[int] = set()
    pending: list[object] = [error]
    while pending:
        if isinstance(each := pending.pop(), BaseException) and id(each) not in seen:
            seen.add(id(each))
            members = getattr(each, "exceptions", ())
            pending += [each.__cause__, each.__context__, *(members if isinstance(members, tuple) else ())]
            yield each


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, which Python has from 3.11. pytest shows the notes on 3.10 too."""
    vars(error).setdefault("__notes__", []).append(note)
