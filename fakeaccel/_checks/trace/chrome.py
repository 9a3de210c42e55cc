"""A trace in Chrome's Trace Event Format: a process for each rank, and a thread for each stream."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fakeaccel._checks.trace.events import Event

FORMAT = 1


def document(events: Sequence[Event], dropped: int) -> dict[str, Any]:
    """Each event lasts one microsecond: the fake knows their order, and nothing of their speed."""
    records: list[dict[str, Any]] = []
    processes: dict[int | None, int] = {}
    lanes: dict[tuple[int | None, str, int], int] = {}
    for time, event in enumerate(events):
        if (pid := processes.get(event.rank)) is None:
            pid = processes[event.rank] = 1 if event.rank is None else event.rank + 2
            name = "main" if event.rank is None else f"rank {event.rank}"
            records.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
        if (tid := lanes.get(lane := (event.rank, event.device, event.stream))) is None:
            # Perfetto takes a thread's id to be unique across processes, and unlike any process's.
            tid = lanes[lane] = 1_000_000 + len(lanes)
            name = f"{event.device} stream {event.stream}"
            records.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}})

        common = {"pid": pid, "tid": tid, "ts": time}
        details = {"bytes": event.nbytes, "line": f"{event.file}:{event.line}"}
        records.append(
            {"ph": "X", "name": event.name, "cat": event.kind, "dur": 1, "args": details, **common}
        )
        if event.kind in ("alloc", "free"):
            records.append(
                {"ph": "C", "name": f"{event.device} memory", "args": {"bytes": event.allocated}, **common}
            )
    return {"traceEvents": records, "otherData": {"format": FORMAT, "dropped_events": dropped}}
