"""The files that a worker writes as it goes, for the controller to read even after a crash."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import cast

from harness._errors import MAX_LINE, clip
from harness._ranks.watchdog import timed_out
from harness._run.messages import Verdict

FATAL = "Fatal: "  # begins the line that a worker prints before it exits on purpose

_LOG_TAIL = 20_000  # bytes
_RUNNER_FRAME = re.compile(
    r'^  File ".*([/\\](_pytest|pluggy|xdist|execnet)[/\\].*|<string>)", line .*\n', re.M
)
_IDLE_THREAD = re.compile(r"^Thread 0x\w+ .*:\n(  <no Python frame>\n)?\n", re.M)


class WorkerFiles:
    def __init__(self, folder: Path, worker: str) -> None:
        self.pid = folder / f"{worker}.pid"
        self.manifest = folder / f"{worker}.json"  # the tests that it collected
        self.log = folder / f"{worker}.log"  # the current test's output, and the stacks at a crash
        self.notes = folder / f"{worker}.notes"  # the input being tried
        self.verdict = folder / f"{worker}.verdict"  # of a failed test, while its cause is being sought

    def read_log(self) -> str:
        if not self.log.exists():
            return ""
        with self.log.open("rb") as file:
            file.seek(max(self.log.stat().st_size - _LOG_TAIL, 0))
            text = file.read().decode(errors="replace")
        return _IDLE_THREAD.sub("", _RUNNER_FRAME.sub("", text)).partition("\nExtension modules:")[0].strip()

    def read_input(self) -> str:
        if not self.notes.exists():
            return ""
        return self.notes.read_bytes().partition(b"\0")[0].decode(errors="replace")

    def read_verdict(self) -> Verdict | None:
        try:
            return cast(Verdict, json.loads(self.verdict.read_text()))
        except (OSError, ValueError):
            return None

    def crash_outcome(self) -> tuple[str, str]:
        """The outcome of the test that the worker did not finish, and what happened, in one line."""
        log = self.read_log()
        if seconds := timed_out(log):
            return "timed_out", f"no answer in {seconds:g} s"
        fatal = re.search(f"(?:Fatal Python error: |{FATAL})(.*)", log)
        return "crashed", clip(fatal[1], MAX_LINE) if fatal else "the process ended"
