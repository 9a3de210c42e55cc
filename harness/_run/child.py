"""Commands that use the device do so in a child process, which may print, crash or hang."""

from __future__ import annotations

import faulthandler
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from harness._errors import HarnessError, trace
from harness._ranks.watchdog import START_LIMIT, watchdog
from harness._report.results import SUPPORT, OpSupport
from harness._run.worker_files import WorkerFiles
from harness._vendor.targets import load_target

Tell = Callable[..., None]  # gives the parent some fields, each of which replaces an earlier value

_MAX_CRASHES = 20
_TO_LOAD = 30.0  # seconds that a script which is meant to hang gets to reach its call


class _Answer(NamedTuple):
    fields: dict[str, Any]
    crash: str  # how the process ended, if it did not finish


def coverage(target: str, timeout: float, *, thorough: bool) -> list[OpSupport]:
    """The ops that common models use come first, and among them those that need work."""
    fatal: dict[str, str] = {}
    while True:
        fields, crash = _ask("coverage", target, timeout, thorough=thorough, fatal=fatal)
        if not crash:
            rows = [OpSupport(*row) for row in fields["rows"]]
            return sorted(
                rows, key=lambda row: (not row.models, SUPPORT.index(row.support), -row.models.count(","))
            )
        if not fields.get("trying") or len(fatal) == _MAX_CRASHES:
            raise HarnessError(f"the process died while listing the ops of {target}: {crash}")
        fatal[fields["trying"]] = crash


def repro(target: str, test_id: str, level: str, form: str | None, timeout: float) -> tuple[str, str]:
    """A script, and what falls short about it. Either may be empty."""
    fields, crash = _ask("repro", target, timeout, test_id=test_id, level=level, form=form)
    if not (script := fields.get("script", "")):
        return "", f"{test_id} ends its process ({crash}), and no script could be made" if crash else fields[
            "remark"
        ]
    if otherwise := _otherwise(script, fields.get("raises"), timeout):
        return script, f"this script does not fail as {test_id} does: {otherwise}"
    return script, ""


def _otherwise(script: str, raises: str | None, timeout: float) -> str:
    """What a script does, unless it raises that exception. For None, it is to crash or hang."""
    with tempfile.TemporaryDirectory(prefix="harness-") as folder:
        (path := Path(folder, "repro.py")).write_text(script, encoding="utf-8")
        try:
            done = subprocess.run(
                [sys.executable, path],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=timeout + _TO_LOAD if raises is None else START_LIMIT,
            )
        except subprocess.TimeoutExpired:
            return "" if raises is None else "it never ends"
    raised = re.findall(
        r"^(?:[\w<>]+\.)*(\w+)(?::|$)", done.stderr.partition("Traceback (most")[2], re.MULTILINE
    )
    if not done.returncode:
        return "it passes, so the fault depends on more than it shows"
    if raises in raised or not raised:
        return ""
    return f"it raises {raised[-1]}"


def _ask(job: str, target: str, timeout: float, **arguments: object) -> _Answer:
    with tempfile.TemporaryDirectory(prefix="harness-") as folder:
        files = WorkerFiles(Path(folder), "child")
        request = json.dumps([job, target, timeout, folder, arguments])
        environment = {"OMP_NUM_THREADS": "1", **os.environ}  # as in a run, since sums depend on it
        with files.log.open("ab") as log:
            command = [sys.executable, "-m", __name__, request]
            subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
        fields = json.loads(files.manifest.read_text()) if files.manifest.exists() else {}
        if "error" in fields:
            raise HarnessError(fields["error"])
        if "loaded" not in fields:
            raise HarnessError(f"the process died while loading {target}\n{files.read_log()}".strip())
        return _Answer(fields, "" if "done" in fields else files.crash_outcome()[1])


def _serve(job: str, target: str, timeout: float, folder: str, arguments: dict[str, Any]) -> None:
    files, fields = WorkerFiles(Path(folder), "child"), {}

    def tell(**more: object) -> None:
        fields.update(more)
        files.manifest.write_text(json.dumps(fields))

    faulthandler.enable(2)
    watchdog.report_to(2)
    watchdog.limit = timeout
    watchdog.restart(START_LIMIT)
    try:
        harness = load_target(target)

        from harness._run import coverage, repro
        from harness._vendor.preflight import preflight

        preflight(harness)
        tell(loaded=True)
        (coverage.survey if job == "coverage" else repro.make_script)(harness, tell, **arguments)
        tell(done=True)
    except HarnessError as error:
        tell(error=str(error))
    except Exception as error:
        tell(error=f"{job} failed\n{trace(error)}")
    watchdog.restart()  # a backend may hang at exit


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
