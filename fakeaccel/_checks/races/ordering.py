"""Going on after a race: adding the wait that the program left out, so that it sees the values it meant."""

from __future__ import annotations

from collections.abc import Callable

from fakeaccel._machine.activity import Activity, Kind
from fakeaccel._machine.state import channels, machine
from fakeaccel._machine.streams import Mark, Timeline


class Completers(list[Callable[[Timeline, Mark], None]]):
    """Each completes the work of a mark whose values are yet to come, as an asynchronous collective's are."""


def stream_waits(stream: Timeline, earlier: Activity[object]) -> None:
    """As `wait_stream` or `Work.wait` would, which also orders what the same omission left unordered."""
    mark = earlier.stream.mark(earlier.tick if earlier.kind is Kind.COLLECTIVE else None)
    for complete in machine.parts[Completers]:
        complete(stream, mark)
    stream.wait(mark)


def host_waits(earlier: Activity[object]) -> None:
    channels.synchronize("query", earlier.stream, polling=True)  # a sync would be a finding of its own
