"""The one path that every allocation, kernel, copy, sync and collective takes.

Checks, the trace and injected faults are observers of its channels.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from fakeaccel._bridge.sites import Site, user_site
from fakeaccel._machine.streams import Mark, Timeline, finish

if TYPE_CHECKING:
    from fakeaccel._machine.memory import Region


class Activity:
    """One thing that the device was asked to do. It holds no tensor, so an observer may keep it.

    `Channel.activity` sets the fields: a constructor in Python would slow every kernel.
    """

    __slots__ = ("channel", "detail", "name", "selection", "site", "stream", "tick")

    channel: Channel
    name: str
    stream: Timeline
    tick: int
    site: Site
    detail: Any
    selection: Any  # the elements that it touches, if it is a kernel that takes an index


# Called with the activity, the regions that it reads, and those that it writes.
Observer = Callable[[Activity, Sequence["Region"], Sequence["Region"]], None]

_wiring = threading.RLock()  # threads attach and detach observers at once


class Channel:
    """The observers of one kind of activity.

    Those in `before` may refuse it by raising. Those in `after` also see, among the writes, the
    tensors that it made.
    """

    __slots__ = ("after", "before", "kind")

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.before: tuple[Observer, ...] = ()
        self.after: tuple[Observer, ...] = ()

    def attach(self, *, before: Observer | None = None, after: Observer | None = None) -> None:
        with _wiring:
            self.before += (before,) if before else ()
            self.after += (after,) if after else ()

    def detach(self, *observers: Observer | None) -> None:
        with _wiring:
            self.before = tuple(each for each in self.before if each not in observers)
            self.after = tuple(each for each in self.after if each not in observers)

    @contextlib.contextmanager
    def observed(self, *, before: Observer | None = None, after: Observer | None = None) -> Iterator[None]:
        self.attach(before=before, after=after)
        try:
            yield
        finally:
            self.detach(before, after)

    def activity(self, name: str, stream: Timeline, detail: Any = None) -> Activity:
        """The next activity on `stream`. No observer has heard of it yet."""
        activity = Activity()
        activity.channel = self
        activity.name = name
        activity.stream = stream
        activity.tick = stream.tick = stream.tick + 1
        activity.site = user_site(None, 3)
        activity.detail = detail
        activity.selection = None
        return activity

    def begin(
        self,
        name: str,
        stream: Timeline,
        reads: Sequence[Region] = (),
        writes: Sequence[Region] = (),
        detail: Any = None,
    ) -> Activity:
        activity = self.activity(name, stream, detail)
        for observe in self.before:
            observe(activity, reads, writes)
        return activity

    def end(self, activity: Activity, reads: Sequence[Region] = (), writes: Sequence[Region] = ()) -> None:
        for observe in self.after:
            observe(activity, reads, writes)


# What an activity's `detail` holds is given beside each channel.
ALLOC = Channel("alloc")  # a `Request`
FREE = Channel("free")  # a `Request`; it comes from a finalizer, so its observers must not raise
KERNEL = Channel("kernel")  # the `OpOverload`
COPY = Channel("copy")  # whether the host goes on without waiting for it
SYNC = Channel("sync")  # the `Mark` that the host waits for
POLL = Channel("poll")  # the `Mark` that a `query()` finds complete, without waiting
RECORD = Channel("record")  # nothing: its stream and its reads are those given to `record_stream`
COLLECTIVE = Channel("collective")  # a description of the call


def synchronize(name: str, stream: Timeline, mark: Mark | None = None, channel: Channel = SYNC) -> None:
    """Make the host wait for `mark`, which is by default all the work on `stream`."""
    if mark is None:
        mark = stream.mark()
    if not (channel.before or channel.after):
        return finish(mark)
    activity = channel.begin(name, stream, detail=mark)
    finish(mark)
    return channel.end(activity)
