"""Races through the allocator: memory freed while another stream uses it, and then given out again.

A real allocator hands a freed block straight back to the stream that allocated it. So the free
itself is harmless, and the race is with the first write to whatever that stream allocates next.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

from fakeaccel._bridge.sites import Site, user_site
from fakeaccel._checks.races import wording
from fakeaccel._errors import StreamRaceError
from fakeaccel._machine.activity import Activity
from fakeaccel._machine.memory import Region
from fakeaccel._machine.state import channels, local, machine
from fakeaccel._machine.streams import Timeline


class FreedInUse(NamedTuple):
    """A block that `owner` may give out after its `tick`, while `use` may still be running."""

    owner: Timeline
    tick: int
    site: Site  # of the free
    use: Activity[object]


class _FreedBlocks:
    def __init__(self) -> None:
        # By owner and using stream. Until the owner catches up, the last use implies the earlier ones.
        self.in_use: dict[tuple[Timeline, Timeline], FreedInUse] = {}
        self.ignored: weakref.WeakKeyDictionary[Timeline, int] = weakref.WeakKeyDictionary()  # up to a tick


def ignore_pending_work() -> None:
    """Call it with every race: that error cuts the program short of its waits, and frees its tensors."""
    machine.parts[_FreedBlocks].ignored.update(local.context.mark().items())


def note_free(owner: Timeline, uses: list[Activity[object]]) -> None:
    blocks = machine.parts[_FreedBlocks]
    uses = [use for use in uses if use.tick > blocks.ignored.get(use.stream, 0)]
    for use in uses:
        known = blocks.in_use.get((owner, use.stream))
        if known is None or known.use.tick < use.tick:
            blocks.in_use[owner, use.stream] = FreedInUse(owner, owner.tick, user_site(), use)
    if uses and _observe not in channels.kernel.after:
        for channel in channels.work:
            channel.attach(after=_observe)


def forget() -> None:
    machine.parts[_FreedBlocks].in_use.clear()
    for channel in channels.work:
        channel.detach(_observe)


def _observe(activity: Activity[object], reads: Sequence[Region], writes: Sequence[Region]) -> None:
    blocks = machine.parts[_FreedBlocks]
    for key, freed in list(blocks.in_use.items()):
        use = freed.use
        if freed.owner.follows(use.stream, use.tick):
            blocks.in_use.pop(key, None)
        elif any(_reuses(region, freed) for region in writes) and not activity.stream.follows(
            use.stream, use.tick
        ):
            blocks.in_use.pop(key, None)
            ignore_pending_work()
            raise _race(freed, activity)
    if not blocks.in_use:
        forget()


def _reuses(region: Region, freed: FreedInUse) -> bool:
    allocation = region.allocation
    if allocation is None or allocation.stream is not freed.owner:
        return False
    return bool(allocation.nbytes) and allocation.birth.tick > freed.tick


def _race(freed: FreedInUse, later: Activity[object]) -> StreamRaceError:
    use = freed.use
    return wording.race(
        f"{wording.name_of(later)} on {later.stream} writes a new tensor, which may have the memory of a "
        f"freed one that {wording.name_of(use)} on {use.stream.label} may still be using",
        [("use", use.site), ("free", freed.site), ("write", later.site)],
        f"Call tensor.record_stream() with {use.stream.label} before dropping the tensor, "
        f"or make {freed.owner.label} wait for that stream.",
    )
