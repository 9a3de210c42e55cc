"""Ordering work between streams."""

from __future__ import annotations

import torch

from harness._testing.suite import Suite, cases, expect

_SIZE = 1 << 18
_STEPS = 24


class Streams(Suite):
    """Streams and events, through `torch.Stream` and `torch.Event`. A synchronous device passes too."""

    def _add_slowly(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add `_STEPS` in place, with enough work that a stream which does not wait would overtake it."""
        for _ in range(_STEPS):
            tensor.add_(1)
        return tensor

    def _zeros(self) -> torch.Tensor:
        tensor = torch.zeros(_SIZE, device=self.device)
        self.harness.synchronize()
        return tensor

    def _current(self) -> torch.Stream:
        return torch.accelerator.current_stream()

    def test_current_stream(self) -> None:
        """The current stream is on the device, and stays the same between calls."""
        stream = self._current()
        self.assert_equal(stream.device, self.device)
        expect(stream == self._current(), "the current stream changed by itself")

    def test_context_sets_and_restores(self) -> None:
        """Nested `with stream:` blocks set the current stream, and restore it."""
        first, outer, inner = self._current(), torch.Stream(self.device), torch.Stream(self.device)
        seen = []
        with outer:
            with inner:
                seen.append(self._current())
            seen.append(self._current())
        self.assert_equal([*seen, self._current()], [inner, outer, first])

    def test_set_stream(self) -> None:
        """`torch.accelerator.set_stream` changes the current stream."""
        first, side = self._current(), torch.Stream(self.device)
        try:
            torch.accelerator.set_stream(side)
            self.assert_equal(self._current(), side)
        finally:
            torch.accelerator.set_stream(first)

    @cases(
        way=[
            "wait_stream",
            "wait_event",
            "event_wait",
            "stream_synchronize",
            "event_synchronize",
            "synchronize",
        ],
        producer=["side", "default"],
    )
    def test_orders_work(self, way: str, producer: str) -> None:
        """After each way of waiting, one stream sees all that another has written."""
        tensor, streams = self._zeros(), [torch.Stream(self.device), self._current()]
        writer, reader = streams if producer == "side" else streams[::-1]
        event = torch.Event(self.device)
        with writer:
            self._add_slowly(tensor)
            event.record()
        {
            "wait_stream": lambda: reader.wait_stream(writer),
            "wait_event": lambda: reader.wait_event(event),
            "event_wait": lambda: event.wait(reader),
            "stream_synchronize": writer.synchronize,
            "event_synchronize": event.synchronize,
            "synchronize": self.harness.synchronize,
        }[way]()
        with reader:
            self.assert_equal(tensor * 2, torch.full((_SIZE,), 2.0 * _STEPS))

    def test_event_marks_the_stream_it_was_given(self) -> None:
        """`Event.record(stream)` marks that stream, and replaces the earlier record."""
        tensor, side = self._zeros(), torch.Stream(self.device)
        event = side.record_event()
        for turn in (1, 2, 3):  # each record takes the place of the last
            side.wait_stream(self._current())
            with side:
                self._add_slowly(tensor)
            event.record(side)
            self._current().wait_event(event)
            self.assert_equal(tensor.clone(), torch.full((_SIZE,), float(turn * _STEPS)))

    def test_waiting_is_transitive(self) -> None:
        """Waiting for a stream also waits for what that stream waited for."""
        tensor, first, second = self._zeros(), torch.Stream(self.device), torch.Stream(self.device)
        with first:
            self._add_slowly(tensor)
        second.wait_stream(first)
        self._current().wait_stream(second)
        self.assert_equal(tensor + 1, torch.full((_SIZE,), _STEPS + 1.0))

    def test_query(self) -> None:
        """An unrecorded event is complete, as are a stream and its event after a synchronization."""
        tensor, side, event = self._zeros(), torch.Stream(self.device), torch.Event(self.device)
        expect(event.query(), "an event that was never recorded is not complete")
        with side:
            self._add_slowly(tensor)
            event.record()
        side.synchronize()
        expect(side.query() and event.query(), "work is not complete after its stream was synchronized")

    def test_elapsed_time(self) -> None:
        """The times between three events are not negative, and are in order."""
        self.require("event_timing")
        tensor = self._zeros()
        start, middle, end = events = [torch.Event(self.device, enable_timing=True) for _ in range(3)]
        for event in events:
            self._add_slowly(tensor)
            event.record()
        end.synchronize()
        part, whole = start.elapsed_time(middle), start.elapsed_time(end)
        expect(0 <= part <= whole, f"the times {part} and {whole} ms are not in order")

    def test_record_stream_delays_reuse(self) -> None:
        """After `record_stream`, freed memory is not reused while that stream may read it."""
        side = torch.Stream(self.device)
        busy, source = self._zeros(), torch.ones(_SIZE, device=self.device)
        side.wait_stream(self._current())
        with side:
            result = self._add_slowly(busy) + source
        source.record_stream(side)
        del source
        fillers = [torch.full((_SIZE,), -1.0, device=self.device) for _ in range(3)]
        self.harness.synchronize()
        self.assert_equal(
            [result, fillers[0]], [torch.full((_SIZE,), _STEPS + 1.0), torch.full((_SIZE,), -1.0)]
        )

    def test_backward_on_a_side_stream(self) -> None:
        """The gradient of a backward pass on a side stream is ready after waiting for that stream."""
        self.require("autograd")
        leaf, side = self._zeros().requires_grad_(), torch.Stream(self.device)
        with side:
            ((leaf + 3) * (leaf + 2)).sum().backward()
        self._current().wait_stream(side)
        self.assert_equal(leaf.grad, torch.full((_SIZE,), 5.0))
        self.harness.synchronize()

    def test_prefetch_from_pinned_memory(self) -> None:
        """Batches that are copied on a side stream arrive intact on the current one."""
        self.require("pinned_memory")
        hosts = [torch.full((_SIZE,), float(index)).pin_memory() for index in range(4)]
        total, side = self._zeros(), torch.Stream(self.device)
        for host in hosts:
            with side:
                batch = host.to(self.device, non_blocking=True)
            self._current().wait_stream(side)
            batch.record_stream(self._current())
            total += batch
        self.assert_equal(total, torch.full((_SIZE,), 6.0))
