"""Which stream each call of a group runs on, as ProcessGroupNCCL chooses it."""

from __future__ import annotations

from fakeaccel._collectives.calls import Call
from fakeaccel._identity import identity
from fakeaccel._machine.state import local, machine
from fakeaccel._machine.streams import Timeline

GROUP = "group"

# The calls of one communicator run in order. It is the group's own, or that of a pair, named by the peer.
Communicator = str | int | None


def communicator_of(call: Call, batched: bool, eager: bool) -> Communicator:
    """A lone transfer has one for its pair of ranks, unless `device_id` made the group's at the start."""
    if not call.is_transfer or batched or (eager and call.peer is not None):
        return GROUP
    return call.peer


class GroupStreams:
    """Those that one rank's end of a group owns."""

    def __init__(self) -> None:
        self._streams: dict[tuple[int, object], Timeline] = {}
        self._used_devices: set[int] = set()

    def own(self, index: int, key: object = GROUP) -> Timeline:
        if (index, key) not in self._streams:
            label = f"the {identity.backend} stream"
            self._streams[index, key] = local.context.new_stream(index, label=label)
        return self._streams[index, key]

    def for_call(
        self, call: Call, index: int, communicator: Communicator, *, blocking: bool, batched: bool
    ) -> Timeline:
        """A blocking call runs on the current stream, and any other on its communicator's."""
        self._used_devices.add(index)
        current = local.streams[index]
        if blocking:
            if earlier := self._streams.get((index, communicator)):
                current.wait(earlier.mark())
            return current
        stream = self.own(index, communicator)
        if batched and call.is_transfer:  # those of one batch run side by side
            stream, earlier = self.own(index, (call.op, call.peer)), stream
            stream.wait(earlier.mark())
        stream.wait(current.mark())
        return stream

    def guess_device(self, global_rank: int) -> int:
        """The device of a barrier that is given none. It is not the current one: see `guessDeviceId`."""
        if self._used_devices:
            return min(self._used_devices)
        if machine.settings.gaudi:  # a Gaudi process has only one
            return local.index
        return global_rank % len(local.context.devices)
