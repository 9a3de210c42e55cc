"""Races on device memory: two accesses, one of them a write, that nothing orders.

While only its own stream has touched an allocation, each region just notes its last read and
write. The first touch from another stream gathers those notes into a `History`.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import cast

from fakeaccel._checks.races import ordering, reuse, wording
from fakeaccel._checks.races.footprints import footprints_of
from fakeaccel._checks.races.history import History
from fakeaccel._machine.activity import Activity, Kind
from fakeaccel._machine.memory import Allocation, Region
from fakeaccel._machine.state import channels

_lock = threading.RLock()  # threads may share a tensor, and so its history


def observe(activity: Activity[object], reads: Sequence[Region], writes: Sequence[Region]) -> None:
    """The check itself. It runs before every kernel, so the single-stream case does all but nothing."""
    if activity.selection:  # it touches only some elements, so its note could not stand for the last one
        return _observe_shared(activity, reads, writes)
    stream = activity.stream
    for region in reads:
        if region.sole_stream is not stream:
            return _observe_shared(activity, reads, writes)
        region.read = activity
    for region in writes:
        if region.sole_stream is not stream:
            return _observe_shared(activity, reads, writes)
        region.write = activity
    return None


def _observe_shared(activity: Activity[object], reads: Sequence[Region], writes: Sequence[Region]) -> None:
    while True:
        with _lock:
            race = _check(activity, reads, writes)
        if race is None:
            return
        reuse.report_race(race)
        ordering.stream_waits(activity.stream, race.earlier)


def _check(
    activity: Activity[object], reads: Sequence[Region], writes: Sequence[Region]
) -> wording.Race | None:
    shared, selection = [], activity.selection
    for regions, writing in ((reads, False), (writes, True)):
        for region in regions:
            if (allocation := region.allocation) is None:
                continue
            partial = selection and selection.narrows(allocation, region.geometry)
            if partial or region.sole_stream is not activity.stream:
                history = _history_of(allocation)
                for footprint in footprints_of(selection, allocation, region.geometry):
                    if conflict := history.conflict(activity, footprint, writing):
                        return _race(*conflict, activity, writing)
                    shared.append((history, footprint, writing))
            elif writing:
                region.write = activity
            else:
                region.read = activity
    # Only now, so that a refused activity leaves no trace and the program can mend it and go on.
    for history, footprint, writing in shared:
        history.add(activity, footprint, writing)
    return None


def observe_record(activity: Activity[object], reads: Sequence[Region], writes: Sequence[Region]) -> None:
    for region in reads:
        if region.allocation is not None:
            with _lock:
                _history_of(region.allocation).recorded.add(activity.stream)


def _history_of(allocation: Allocation) -> History:
    if allocation.history is None:
        allocation.history, allocation.on_free = History(allocation), _freed
        for region in list(allocation.regions.values()):
            region.sole_stream = None
    return cast(History, allocation.history)


def switch(on: bool) -> None:
    for channel in channels.work:
        channel.detach(observe)
        channel.attach(before=observe if on else None)


def _freed(allocation: Allocation) -> None:
    if observe in channels.kernel.before and allocation.nbytes:
        reuse.note_free(allocation.stream, _history_of(allocation).unprotected(allocation.stream))


def _race(earlier: Activity[object], wrote: bool, later: Activity[object], writes: bool) -> wording.Race:
    on_groups_stream = earlier.stream.label != f"stream {earlier.stream.id}"
    if earlier.kind is Kind.COLLECTIVE and on_groups_stream:
        mend = f"Call wait() on the Work that {earlier.name} returned before touching its tensors."
    else:
        module = f"torch.{later.stream.allocator.device.type}"
        mend = f"Order them, before the second line: {module}.current_stream().wait_stream(the_other_stream)"
    return wording.Race(
        f"{wording.name_of(later)} on {later.stream} {wording.noun(writes)}s a tensor that "
        f"{wording.name_of(earlier)} on {earlier.stream.label} may still be {wording.gerund(wrote)}",
        [(wording.noun(wrote), earlier.site), (wording.noun(writes), later.site)],
        mend,
        earlier,
    )
