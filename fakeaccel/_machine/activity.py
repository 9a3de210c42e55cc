"""The record of one allocation, kernel, copy, sync or collective."""

from __future__ import annotations

import enum
from typing import Generic, NamedTuple, TypeVar

import torch

from fakeaccel._bridge.sites import Site
from fakeaccel._machine.selection import Selection
from fakeaccel._machine.streams import Timeline

_Detail = TypeVar("_Detail", covariant=True)


class Kind(enum.Enum):
    ALLOC = "alloc"
    FREE = "free"
    KERNEL = "kernel"
    COPY = "copy"
    SYNC = "sync"
    POLL = "poll"
    RECORD = "record"
    COLLECTIVE = "collective"


class Activity(Generic[_Detail]):
    """One thing that the device was asked to do. It holds no tensor, so an observer may keep it.

    `Channel.activity` sets the fields: a constructor in Python would slow every kernel.
    """

    __slots__ = ("detail", "kind", "name", "selection", "site", "stream", "tick")

    kind: Kind
    name: str
    stream: Timeline
    tick: int
    site: Site
    detail: _Detail
    selection: Selection | None  # the elements that it touches, if it is a kernel that takes an index


class Request(NamedTuple):
    """What an allocation asks for, or a free gives back."""

    nbytes: int
    dtype: torch.dtype


class CopyMode(enum.Enum):
    """When a copy is done with the host's memory."""

    AT_THE_CALL = enum.auto()  # the host waits, or its memory is pageable, or none of it is used
    ON_THE_STREAM = enum.auto()  # the memory is pinned, and the host goes on
    STAGED = enum.auto()  # the host reads its pinned memory into a temporary, without waiting for the stream


class CollectiveCall(NamedTuple):
    """Which call of which group a collective is."""

    group: str
    number: int
    nbytes: int

    def __str__(self) -> str:
        return f"call {self.number} of {self.group}"
