"""Running each step of a backward pass on the stream of its forward step, as torch does on CUDA."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fakeaccel._machine.activity import Activity
from fakeaccel._machine.memory import Region
from fakeaccel._machine.state import channels, local
from fakeaccel._machine.streams import Timeline

_ACCUMULATOR = 2**64 - 1  # the sequence number of every node that accumulates into a leaf


class _Follower(dict[int, Timeline]):
    """A thread's current streams during a backward pass. They change as the engine moves on.

    Each stream waits for the one before it. That is more order than CUDA gives, so a race between
    two branches of one graph goes unseen, but no correct program is blamed.
    """

    def __init__(self, caller: dict[int, Timeline]) -> None:
        self.caller = {index: caller[index] for index in local.context.default_streams}
        super().__init__(self.caller)
        self.start = {stream: stream.tick for stream in list(local.context.streams.values())}
        self.thread = threading.get_ident()
        self.outer = self.node = _current_node()
        self.engine = dict(self.caller)  # what the engine has chosen, which a hook may override

    def __missing__(self, index: int) -> Timeline:
        stream = self.caller[index] = self.engine[index] = local.context.default_stream(index)
        return self.setdefault(index, stream)

    def __getitem__(self, index: int) -> Timeline:
        if (node := _current_node()) != self.node and node != _ACCUMULATOR:
            self.move_to(node)
        return super().__getitem__(index)

    def move_to(self, node: int | None) -> None:
        self.node = node
        wanted = self.caller if node is None or node == self.outer else local.history.at(node)
        for index, previous in self.engine.items():
            stream = wanted.get(index) or local.context.default_stream(index)
            if stream is not previous:
                stream.wait(previous.mark())
                self[index] = self.engine[index] = stream

    def hand_over(
        self, activity: Activity[object], reads: Sequence[Region], writes: Sequence[Region]
    ) -> None:
        """Record the stream on gradients that another one made, as the engine does."""
        stream = activity.stream
        if threading.get_ident() != self.thread or self.engine.get(stream.index) is not stream:
            return
        if crossing := [each for each in (*reads, *writes) if self.is_foreign_gradient(each, stream)]:
            channels.record_stream(stream, crossing)

    def is_foreign_gradient(self, region: Region, stream: Timeline) -> bool:
        if region.allocation is None or (home := region.allocation.stream) is stream:
            return False
        return home is self.caller.get(home.index) or region.allocation.birth.tick > self.start.get(home, 0)


def _current_node() -> int | None:
    node: Any = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


@contextlib.contextmanager
def other_threads_streams() -> Iterator[None]:
    """Order a pass as if it ran on every stream on which another thread has made a graph.

    A node does not say which thread made it, so the pass cannot follow those streams one by one.
    """
    here = threading.current_thread()
    theirs = [stream for stream, thread in list(local.context.graph_makers.items()) if thread is not here]
    for stream in theirs:
        local.streams[stream.index].wait(stream.mark())
    try:
        yield
    finally:
        for stream in theirs:
            stream.wait(local.streams[stream.index].mark())


@contextlib.contextmanager
def forward_streams() -> Iterator[None]:
    if not local.history.starts:
        yield
        return
    caller = local.streams
    local.streams = follower = _Follower(caller)
    try:
        with channels.kernel.observed(before=follower.hand_over):
            yield
    finally:
        follower.move_to(None)
        local.streams = caller
        local.history.note(caller)
