"""The pytest plugin in each worker: it loads the device, and keeps a log in case it dies."""

from __future__ import annotations

import faulthandler
import fnmatch
import gc
import json
import os
import signal
import sys
import traceback
from collections.abc import Generator, Iterable, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness._errors import HarnessError, RankCrashed, RankTimedOut, headline, suggest
from harness._ranks.watchdog import START_LIMIT, watchdog
from harness._run.messages import Listing, Manifest, Verdict
from harness._run.options import Options
from harness._run.worker_files import FATAL, WorkerFiles
from harness._vendor.device import device_name
from harness._vendor.targets import load_target

if TYPE_CHECKING:
    from harness._testing.entry import Entry

_PACKAGE = str(Path(__file__).parents[1])


def pytest_configure(config: pytest.Config) -> None:
    if given := getattr(config, "workerinput", None):
        worker = Worker(Options(**given["options"]), WorkerFiles(Path(given["folder"]), given["workerid"]))
        config.pluginmanager.register(worker)


class _GeneratedModule(pytest.Module):
    """The one test file of a run. It is empty until the worker adds its classes."""

    worker: Worker

    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        self.worker.populate(vars(self.obj))
        return super().collect()


class Worker:
    def __init__(self, options: Options, files: WorkerFiles) -> None:
        self.options, self.files = options, files
        self.entries: list[Entry] = []
        self.error = ""
        self.worked_at_start: bool | None = None  # whether the device did before the first test
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the controller decides what Ctrl-C ends
        files.pid.write_text(str(os.getpid()))
        self.log = os.open(files.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for descriptor in (1, 2):
            os.dup2(self.log, descriptor)
        faulthandler.enable(self.log)
        watchdog.report_to(self.log, os.open(files.notes, os.O_WRONLY | os.O_CREAT))
        watchdog.limit = options.timeout
        watchdog.restart(START_LIMIT)

    def populate(self, scope: MutableMapping[str, Any]) -> None:
        options = self.options
        gc.disable()  # importing makes millions of objects that all stay
        try:
            self.harness = load_target(options.target)

            from harness._run.catalog import at_level, catalog
            from harness._run.generate import add_classes

            self.entries = catalog(
                self.harness, [*map(Path, options.gap_files)], rewriting=options.rewriting_gaps
            )
            chosen = self._named() if options.ids else at_level(self.entries, options.level)
            add_classes(self.harness, [entry for entry in chosen if options.in_shard(entry.id)], scope)
        except HarnessError as error:
            self.error = str(error)
        except Exception:
            self.error = f"the tests could not be listed\n{traceback.format_exc()}"

    def _device_works(self) -> bool:
        import torch

        try:
            torch.ones(1).to(self.harness.device).cpu()
            self.harness.synchronize()
        except Exception:
            return False
        return True

    def _named(self) -> list[Entry]:
        ids, named = [entry.id for entry in self.entries], set()
        for pattern in self.options.ids:
            if not (matches := [pattern] if pattern in ids else fnmatch.filter(ids, pattern)):
                raise HarnessError(f"no test has the id {pattern!r}.{suggest(pattern, ids)}")
            named.update(matches)
        return [entry for entry in self.entries if entry.id in named]

    def pytest_pycollect_makemodule(self, module_path: Path, parent: pytest.Collector) -> pytest.Module:
        module = _GeneratedModule.from_parent(parent, path=module_path)
        module.worker = self
        return module

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        try:
            yield
        except pytest.UsageError as error:  # a malformed -k
            self.error = self.error or str(error)
            items.clear()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        manifest: Manifest = {"error": self.error} if self.error else self._manifest(session.items)
        self.files.manifest.write_text(json.dumps(manifest))
        gc.freeze()
        gc.enable()
        watchdog.cancel()

    def _manifest(self, items: list[pytest.Item]) -> Manifest:
        import torch

        tests = {item.nodeid: _listing(_entry_of(item)) for item in items}
        running = {test["id"] for test in tests.values()}
        return {
            "about": {
                "device": self.harness.device_type,
                "device_name": device_name(self.harness),
                "torch": str(torch.__version__),
            },
            "tests": tests,
            "gaps_elsewhere": {
                e.id: [e.gap.pattern, e.gap.reason] for e in self.entries if e.gap and e.id not in running
            },
        }

    def pytest_runtest_logstart(self) -> None:
        os.ftruncate(self.log, 0)
        watchdog.note(str)
        watchdog.restart()
        if self.worked_at_start is None:
            self.worked_at_start = self._device_works()

    def pytest_runtest_logfinish(self) -> None:
        watchdog.cancel()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> pytest.TestReport:
        """Report every test to pytest as passed, so that it does not format thousands of tracebacks."""
        result = None
        if call.when == "call" or call.excinfo:
            result = self._result(_entry_of(item), call.excinfo.value if call.excinfo else None)
            result["seconds"] = round(call.duration, 4)
        assert call.when != "collect"
        return pytest.TestReport(item.nodeid, ("", None, ""), {}, "passed", None, call.when, verdict=result)

    def _result(self, entry: Entry, error: BaseException | None) -> Verdict:
        if error is None:
            return {"outcome": "passed"}
        if isinstance(error, pytest.skip.Exception):
            return {"outcome": "skipped", "reason": _printable(str(error))}
        if self.worked_at_start and not self._device_works():
            print(f"{_trace(error)}\n{FATAL}the device stopped working after {headline(error)}", flush=True)
            os._exit(1)  # as after a device-side assertion: only a new process can use it again
        if isinstance(error, pytest.xfail.Exception):
            return self._failure(error.__cause__ or error) | {"outcome": "known_gap", "reason": str(error)}
        result = self._failure(error)
        if isinstance(error, (RankCrashed, RankTimedOut)):
            outcome = "crashed" if isinstance(error, RankCrashed) else "timed_out"
            return result | {
                "outcome": outcome,
                "cause": f"{entry.suite.name}: a rank {outcome.replace('_', ' ')}",
            }

        from harness._run.causes import likely_cause

        print(f"{result['details']}\nThat failed the test. Looking for its cause:", flush=True)
        watchdog.restart()
        return result | {"outcome": "failed", "cause": _printable(likely_cause(self.harness, entry, error))}

    def _failure(self, error: BaseException) -> Verdict:
        from harness._inputs.check import FailedCase

        sys.stdout.flush()
        sys.stderr.flush()
        output = self.files.read_log()
        details = _trace(error) + (f"\noutput:\n{output}" if output else "")
        found: Verdict = {
            "message": _printable(headline(error)),
            "details": _printable(details),
            "input": _printable(str(getattr(error, "call", ""))),
        }
        if isinstance(error, FailedCase):
            found |= {"form": error.form, "size": error.size}
        return found


def _entry_of(item: Any) -> Entry:
    entry: Entry = item.function._entry
    return entry


def _listing(entry: Entry) -> Listing:
    gap: Listing = {"gap": entry.gap.pattern, "gap_reason": entry.gap.reason} if entry.gap else {}
    dtype = str(entry.params.get("dtype", "")).removeprefix("torch.")
    return {"id": entry.id, "op": str(entry.params.get("op", "")), "dtype": dtype, **gap}


def _trace(error: BaseException) -> str:
    """The traceback from the test's own frame on, without `generate._run`, `execute` and its `_call`."""
    frames = start = error.__traceback__
    while frames is not None:
        code = frames.tb_frame.f_code
        if code.co_filename.startswith(_PACKAGE) and code.co_name in ("_run", "execute", "_call"):
            start = frames.tb_next or frames
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, start))[-8000:]


def _printable(text: str) -> str:
    """A lone surrogate would break the channel to the controller."""
    return text.encode(errors="backslashreplace").decode()
