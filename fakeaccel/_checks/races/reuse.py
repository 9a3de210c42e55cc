"""Races through the allocator: memory freed while another stream uses it, and then given out again.

A real allocator hands a freed block straight back to the stream that allocated it. So the free
itself is harmless, and the race is with the first write to whatever that stream allocates next.
"""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from fakeaccel._bridge.sites import Site, user_site
from fakeaccel._checks.races import wording
from fakeaccel._errors import StreamRaceError
from fakeaccel._findings.reporting import report
from fakeaccel._machine.activity import Activity
from fakeaccel._machine.memory import Allocation, Region
from fakeaccel._machine.state import channels, local, machine
from fakeaccel._machine.streams import Timeline

_lock = threading.RLock()  # any thread may free a tensor


class FreedInUse(NamedTuple):
    """A block that `owner` may give out after its `tick`, while `use` may still be running."""

    owner: Timeline
    tick: int
    site: Site  # of the free
    use: Activity[object]


class _FreedBlocks:
    def __init__(self) -> None:
        # By owner, then by using stream, in the order of the frees. Until the owner catches up, a stream's
        # last use implies its earlier ones.
        self.in_use: OrderedDict[Timeline, OrderedDict[Timeline, FreedInUse]] = OrderedDict()
        self.ignored: weakref.WeakKeyDictionary[Timeline, int] = weakref.WeakKeyDictionary()  # up to a tick


def report_race(race: wording.Race) -> None:
    """The way for every race: its error cuts the program short of its waits, and frees its tensors."""
    device = race.earlier.stream.allocator.device
    try:
        report(StreamRaceError, f"{race.headline}.", race.mend, lines=race.lines, device=device)
    except StreamRaceError:
        machine.parts[_FreedBlocks].ignored.update(local.context.mark().items())
        raise


def note_free(owner: Timeline, uses: list[Activity[object]]) -> None:
    blocks = machine.parts[_FreedBlocks]
    uses = [use for use in uses if use.tick > blocks.ignored.get(use.stream, 0)]
    for use in uses:
        with _lock:
            frees = blocks.in_use.setdefault(owner, OrderedDict())
            known = frees.get(use.stream)
            if known is None or known.use.tick < use.tick:
                frees.pop(use.stream, None)
                frees[use.stream] = FreedInUse(owner, owner.tick, user_site(), use)
            if _observe not in channels.kernel.after:
                for channel in channels.work:
                    channel.attach(after=_observe)


def forget() -> None:
    machine.parts[_FreedBlocks].in_use.clear()
    for channel in channels.work:
        channel.detach(_observe)


def _observe(activity: Activity[object], reads: Sequence[Region], writes: Sequence[Region]) -> None:
    in_use = machine.parts[_FreedBlocks].in_use
    with _lock:
        for region in writes:
            allocation = region.allocation
            if allocation is not None and allocation.nbytes and (frees := in_use.get(allocation.stream)):
                _check(activity, allocation, frees)
        if in_use:  # look at one owner each time, so that this observer leaves once all have caught up
            owner, frees = in_use.popitem(last=False)
            while frees and _has_caught_up(frees[stream := next(iter(frees))]):
                del frees[stream]
            if frees:
                frees.update(in_use.pop(owner, {}))  # from a finalizer that has run meanwhile
                in_use[owner] = frees
        if not in_use:
            forget()


def _check(
    activity: Activity[object], allocation: Allocation, frees: OrderedDict[Timeline, FreedInUse]
) -> None:
    """Check a write to `allocation` against the blocks that its stream had freed before it."""
    if allocation.birth.tick <= next(iter(frees.values())).tick:
        return
    for stream, freed in frees.copy().items():
        if _has_caught_up(freed):
            del frees[stream]
        elif allocation.birth.tick > freed.tick and not activity.stream.follows(stream, freed.use.tick):
            del frees[stream]
            report_race(_race(freed, activity))
            for waiting in {freed.owner, activity.stream}:
                waiting.wait(stream.mark(freed.use.tick))


def _has_caught_up(freed: FreedInUse) -> bool:
    return freed.owner.follows(freed.use.stream, freed.use.tick)


def _race(freed: FreedInUse, later: Activity[object]) -> wording.Race:
    use = freed.use
    return wording.Race(
        f"{wording.name_of(later)} on {later.stream} writes a new tensor, which may have the memory of a "
        f"freed one that {wording.name_of(use)} on {use.stream.label} may still be using",
        [("use", use.site), ("free", freed.site), ("write", later.site)],
        f"Call tensor.record_stream() with {use.stream.label} before dropping the tensor, "
        f"or make {freed.owner.label} wait for that stream.",
        use,
    )
