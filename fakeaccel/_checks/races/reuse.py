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
from fakeaccel._machine.activity import COLLECTIVE, COPY, KERNEL, Activity
from fakeaccel._machine.memory import Region
from fakeaccel._machine.state import local
from fakeaccel._machine.streams import Timeline


class Hazard(NamedTuple):
    """A block that `owner` may give out after its `tick`, while `use` may still be running."""

    owner: Timeline
    tick: int
    site: Site  # of the free
    use: Activity


# By owner and using stream. Until the owner catches up, the last use implies the earlier ones.
_hazards: dict[tuple[Timeline, Timeline], Hazard] = {}
_excused: weakref.WeakKeyDictionary[Timeline, int] = weakref.WeakKeyDictionary()


def excuse_unfinished() -> None:
    """Call it with every race: that error cuts the program short of its waits, and frees its tensors."""
    _excused.update(local.context.mark())


def note_free(owner: Timeline, uses: list[Activity]) -> None:
    uses = [use for use in uses if use.tick > _excused.get(use.stream, 0)]
    for use in uses:
        known = _hazards.get((owner, use.stream))
        if known is None or known.use.tick < use.tick:
            _hazards[owner, use.stream] = Hazard(owner, owner.tick, user_site(), use)
    if uses and _observe not in KERNEL.after:
        for channel in (KERNEL, COPY, COLLECTIVE):
            channel.attach(after=_observe)


def forget() -> None:
    _hazards.clear()
    for channel in (KERNEL, COPY, COLLECTIVE):
        channel.detach(_observe)


def _observe(activity: Activity, reads: Sequence[Region], writes: Sequence[Region]) -> None:
    for key, hazard in list(_hazards.items()):
        use = hazard.use
        if hazard.owner.follows(use.stream, use.tick):
            _hazards.pop(key, None)
        elif any(_reuses(region, hazard) for region in writes) and not activity.stream.follows(
            use.stream, use.tick
        ):
            _hazards.pop(key, None)
            excuse_unfinished()
            raise _race(hazard, activity)
    if not _hazards:
        forget()


def _reuses(region: Region, hazard: Hazard) -> bool:
    allocation = region.allocation
    if allocation is None or allocation.stream is not hazard.owner:
        return False
    return bool(allocation.nbytes) and allocation.birth.tick > hazard.tick


def _race(hazard: Hazard, later: Activity) -> StreamRaceError:
    use = hazard.use
    return wording.race(
        f"{wording.name_of(later)} on {later.stream} writes a new tensor, which may have the memory of a "
        f"freed one that {wording.name_of(use)} on {use.stream.label} may still be using",
        [("use", use.site), ("free", hazard.site), ("write", later.site)],
        f"Call tensor.record_stream() with {use.stream.label} before dropping the tensor, "
        f"or make {hazard.owner.label} wait for that stream.",
    )
