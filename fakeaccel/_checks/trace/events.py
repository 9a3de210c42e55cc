"""What a trace keeps of each activity."""

from __future__ import annotations

from typing import NamedTuple

KINDS = ("kernel", "copy", "sync", "collective", "alloc", "free")


class Event(NamedTuple):
    """One activity."""

    kind: str  # one of `KINDS`
    name: str
    device: str
    stream: int  # 0 is the default one; the others count up as the trace first meets them
    rank: int | None
    nbytes: int  # written by a kernel or copy, sent by a collective, or allocated or freed
    allocated: int  # the bytes that the rank holds on the device afterwards
    file: str
    line: int
