"""Profiling a program that uses the device."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from harness._testing.suite import Suite, expect


class Profiler(Suite):
    """`torch.profiler` sees the device's ops, and changes no result."""

    def _profiled(self) -> profile:
        values = torch.randn(3, 5)
        matrix = values.to(self.device)
        profiler = profile(activities=[ProfilerActivity.CPU], record_shapes=True)
        with profiler:
            with record_function("a step"):
                result = torch.mm(matrix, matrix.t())
            self.harness.synchronize()
        self.assert_close(result, values @ values.t(), slack=4)
        return profiler

    def test_records_ops_with_their_shapes(self) -> None:
        """An op's event has its input shapes, and the enclosing label as its parent."""
        events = [event for event in self._profiled().events() if event.name == "aten::mm"]
        expect(events, "the profile has no aten::mm")
        self.assert_equal(
            (events[0].input_shapes[:2], events[0].cpu_parent.name), ([[3, 5], [5, 3]], "a step")
        )

    def test_table(self) -> None:
        """The table of averages lists the op."""
        expect("aten::mm" in self._profiled().key_averages().table(), "the table has no aten::mm")

    def test_chrome_trace(self) -> None:
        """The exported trace holds the op and the label."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            self._profiled().export_chrome_trace(str(path))
            names = {event.get("name") for event in json.loads(path.read_text())["traceEvents"]}
        expect({"aten::mm", "a step"} <= names, "the trace lacks an op or a label")

    def test_records_backward(self) -> None:
        """The profile holds the nodes of a backward pass."""
        self.require("autograd")
        leaf = torch.ones(3, device=self.device, requires_grad=True)
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            leaf.exp().sum().backward()
        expect(any("ExpBackward" in event.name for event in profiler.events()), "the profile has no backward")
