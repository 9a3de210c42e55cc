"""The pytest plugin that runs the workers. It never imports torch, so no device can crash it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import pytest
from xdist.scheduler import LoadScheduling  # type: ignore[import-untyped]
from xdist.workermanage import WorkerController  # type: ignore[import-untyped]

from harness._errors import HarnessError, trace, without_addresses
from harness._report.results import Result, Run
from harness._run.messages import Manifest, Verdict
from harness._run.options import Options
from harness._run.worker_files import WorkerFiles

Progress = Callable[[Run, "Result | None"], None]  # told of the run once it is known, and of each result

_UNUSED_PLUGINS = (
    *("terminal", "cacheprovider", "faulthandler", "warnings", "logging", "unittest", "doctest"),
    *("unraisableexception", "threadexception", "junitxml"),
)


def run(options: Options, progress: Progress) -> Run:
    """Run the tests. Raises `HarnessError` if the target cannot be loaded or its tests listed."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="harness-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "_.py").touch()  # each worker fills it; no -k will match its name
        (folder / "pytest.ini").write_text("[pytest]\n")
        arguments = [
            *(f"{folder}/_.py", f"--config-file={folder}/pytest.ini", f"--rootdir={folder}", "--noconftest"),
            *("--import-mode=importlib", "--assert=plain", "--capture=no", f"-k={options.keyword}"),
            *("-p", "xdist.plugin", "-p", "harness._run.worker", f"-n={options.workers}"),
            *("--max-worker-restart=1000000", "--maxschedchunk=40"),
            *(word for plugin in _UNUSED_PLUGINS for word in ("-p", f"no:{plugin}")),
        ]
        # The user's pytest set-up is for their own tests. Workers are many, so each keeps to one thread.
        environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
        environment["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
        controller = _Controller(options, folder, progress)
        try:
            with mock.patch.dict(os.environ, environment):
                pytest.main([argument for argument in arguments if argument != "-k="], [controller])
        except KeyboardInterrupt:
            controller.pytest_keyboard_interrupt()
        except Exception as error:  # the results so far are still worth having
            controller.pytest_internalerror(trace(error))
    return controller.finish(time.monotonic() - started)


class _Scheduler(LoadScheduling):  # type: ignore[misc]
    def check_schedule(self, node: WorkerController, duration: float = 0) -> None:
        # The node may have died an instant ago. Its tests are handed on once that is noticed.
        with contextlib.suppress(OSError):
            super().check_schedule(node, duration)


class _Controller:
    def __init__(self, options: Options, folder: Path, progress: Progress) -> None:
        self.options, self.folder, self.progress = options, folder, progress
        self.run = Run({"target": options.target, "level": options.level}, [])
        self.by_node_id: dict[str, Result] = {}
        self.live: set[str] = set()
        self.collected: set[str] = set()
        self.crashes = 0
        self.error = ""

    def finish(self, seconds: float) -> Run:
        if self.error:
            raise HarnessError(self.error)
        if not self.collected and not self.run.stopped:
            raise HarnessError("pytest could not start its workers")
        for result in self.run.results:
            if result.outcome == "not_run":
                result.reason = self.run.stopped = self.run.stopped or "the run ended early"
        self.run.seconds = seconds
        self.run.merge_causes()
        return self.run

    def _files(self, node: WorkerController) -> WorkerFiles:
        return WorkerFiles(self.folder, node.gateway.id)

    def _stop(self, why: str) -> None:
        """Kill the workers. xdist would let each finish its queue, which may hold more hangs."""
        self.run.stopped = self.run.stopped or why
        while self.live:
            with contextlib.suppress(OSError, ValueError):  # it is gone, or has not yet written its pid
                os.kill(int(WorkerFiles(self.folder, self.live.pop()).pid.read_text()), signal.SIGKILL)

    def _abort(self, why: str) -> None:
        if not self.run.results:
            self.error = why
        self._stop(why)
        pytest.exit("", returncode=1)

    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: object) -> LoadScheduling:
        return _Scheduler(config, log)

    def pytest_configure_node(self, node: WorkerController) -> None:
        node.workerinput.update(options=dataclasses.asdict(self.options), folder=str(self.folder))
        self.live.add(node.gateway.id)

    def pytest_xdist_node_collection_finished(self, node: WorkerController) -> None:
        manifest: Manifest = json.loads(self._files(node).manifest.read_text())
        if "error" in manifest:
            self._abort(manifest["error"])
        if not self.collected:
            self.by_node_id = {node_id: Result(**test) for node_id, test in manifest["tests"].items()}
            self.run.about.update(manifest["about"], shard="{}/{}".format(*self.options.shard))
            self.run.results = list(self.by_node_id.values())
            self.run.gaps_elsewhere = manifest["gaps_elsewhere"]
            self.run.gaps, self.run.gaps_are_known = manifest["gaps"], True
            self.progress(self.run, None)
        elif list(manifest["tests"]) != list(self.by_node_id):
            self._abort("two workers collected different tests: give @cases its values in a fixed order")
        self.collected.add(node.gateway.id)

    def pytest_testnodedown(self, node: WorkerController, error: object) -> None:
        self.live.discard(node.gateway.id)
        if error and node.gateway.id not in self.collected:
            log = self._files(node).read_log()
            self._abort(f"the process died while loading {self.options.target}\n{log}".strip())

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if fields := getattr(report, "verdict", None):
            self._record(report.nodeid, fields)

    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        files, result = self._files(report.node), self.by_node_id[crashitem]
        if verdict := files.read_verdict():  # the test was over, and only the search for its cause is lost
            return self._record(crashitem, verdict)
        outcome, message = files.crash_outcome()
        where = result.op or "/".join(result.id.split("/")[:2])
        fields: Verdict = {
            "outcome": outcome,
            "message": message,
            "cause": f"{where}: {without_addresses(message)}",
        }
        if result.gap:
            fields = {"outcome": "known_gap", "message": message, "reason": result.gap_reason}
        self._record(crashitem, fields | {"details": files.read_log(), "input": files.read_input()})

    def _record(self, node_id: str, fields: Verdict) -> None:
        result = self.by_node_id[node_id]
        for name, value in fields.items():
            setattr(result, name, value)
        if result.message:
            result.repeat = self.options.repeat(result.id)
        self.progress(self.run, result)
        self.crashes += result.outcome in ("crashed", "timed_out")
        if self.crashes > self.options.max_crashes:
            self._abort(f"the crash budget of {self.options.max_crashes} was exceeded")

    def pytest_keyboard_interrupt(self) -> None:
        self._stop("the run was interrupted")

    def pytest_internalerror(self, excrepr: object) -> bool:
        self._stop(f"pytest failed\n{excrepr}")
        return True
