"""The pytest plugin in each worker: it loads the device, and keeps a log in case it dies."""

from __future__ import annotations

import contextlib
import faulthandler
import fnmatch
import gc
import json
import os
import signal
import sys
from collections.abc import Generator, Iterable, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness._errors import (
    MAX_LINE,
    HarnessError,
    RankCrashed,
    RankTimedOut,
    clip,
    headline,
    suggest,
    text_of,
    trace,
)
from harness._ranks.watchdog import START_LIMIT, watchdog
from harness._run.messages import Listing, Manifest, Verdict
from harness._run.options import Options
from harness._run.worker_files import FATAL, WorkerFiles
from harness._vendor.device import device_name
from harness._vendor.targets import load_target

if TYPE_CHECKING:
    from harness._testing.entry import Entry

_PACKAGE = str(Path(__file__).parents[1])
_PREFLIGHT_LIMIT = 120.0  # seconds: a first op may start a compiler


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
        self.known: Verdict = {}  # what is known of the current test, whatever its outcome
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

            from harness._run.catalog import catalog
            from harness._run.generate import add_classes
            from harness._vendor.preflight import preflight

            watchdog.restart(max(options.timeout, _PREFLIGHT_LIMIT))
            preflight(self.harness)
            watchdog.restart(START_LIMIT)
            self.entries = catalog(
                self.harness, [*map(Path, options.gap_files)], rewriting=options.rewriting_gaps
            )
            add_classes(
                self.harness, [entry for entry in self._chosen() if options.in_shard(entry.id)], scope
            )
        except HarnessError as error:
            self.error = str(error)
        except BaseException as error:
            self.error = f"the tests could not be listed\n{trace(error)}"

    def _chosen(self) -> list[Entry]:
        from harness._run.catalog import as_at_level, at_level

        options = self.options
        if not options.ids and options.only is None:
            return at_level(self.entries, options.level)
        ids, named = [entry.id for entry in self.entries], set()
        for pattern in options.ids or ("*",):
            if not (matches := [pattern] if pattern in ids else fnmatch.filter(ids, pattern)):
                raise HarnessError(f"no test has the id {pattern!r}.{suggest(pattern, ids)}")
            named.update(matches)
        if options.only is not None:
            named.intersection_update(options.only)
        return as_at_level([entry for entry in self.entries if entry.id in named], options.level)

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
        gc.set_threshold(10_000)  # a case makes hundreds of objects, and hardly a cycle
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
            "gaps": {gap.pattern: gap.reason for entry in self.entries for gap in entry.gaps},
            "gaps_elsewhere": {
                e.id: [e.gap.pattern, e.gap.reason] for e in self.entries if e.gap and e.id not in running
            },
        }

    def pytest_runtest_logstart(self) -> None:
        os.ftruncate(self.log, 0)
        watchdog.note(str)
        watchdog.restart()

    def pytest_runtest_logfinish(self) -> None:
        watchdog.cancel()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> pytest.TestReport:
        """Report every test to pytest as passed, so that it does not format thousands of tracebacks."""
        result = None
        if call.when == "call" or call.excinfo:
            self.known = {"seconds": round(call.duration, 4), "forms": _forms_of(item)}
            result = self._result(_entry_of(item), call.excinfo.value if call.excinfo else None) | self.known
        assert call.when != "collect"
        return pytest.TestReport(item.nodeid, ("", None, ""), {}, "passed", None, call.when, verdict=result)

    def _result(self, entry: Entry, raised: BaseException | None) -> Verdict:
        from harness._run.causes import evident_cause, likely_cause
        from harness._run.verdicts import Escaped
        from harness._vendor.preflight import device_works

        if raised is None:
            return {"outcome": "passed"}
        if isinstance(raised, pytest.skip.Exception):
            return {"outcome": "skipped", "reason": _printable(clip(text_of(raised), MAX_LINE))}
        error = raised
        if isinstance(raised, (Escaped, pytest.xfail.Exception)) and raised.__cause__ is not None:
            error = raised.__cause__
        if not device_works(self.harness):
            last_words = f"{_trace(error)}\n{FATAL}the device stopped working after {headline(error)}\n"
            os.write(self.log, _printable(last_words).encode())
            os._exit(1)  # as after a device-side assertion: only a new process can use it again
        result = self._failure(error)
        if isinstance(raised, pytest.xfail.Exception):
            return result | {"outcome": "known_gap", "reason": _printable(text_of(raised))}
        if isinstance(error, (RankCrashed, RankTimedOut)):
            outcome = "crashed" if isinstance(error, RankCrashed) else "timed_out"
            return result | {
                "outcome": outcome,
                "cause": f"{entry.suite.name}: a rank {outcome.replace('_', ' ')}",
            }

        # The search uses the device again, so it may raise, crash or hang. The failure stands all the same.
        result |= {"outcome": "failed", "cause": _printable(evident_cause(entry, error))}
        with contextlib.suppress(OSError):
            self.files.verdict.write_text(json.dumps(result | self.known))
        watchdog.restart()
        with contextlib.suppress(BaseException):
            result["cause"] = _printable(likely_cause(self.harness, entry, error))
        if not device_works(self.harness):
            os._exit(1)
        self.files.verdict.unlink(missing_ok=True)
        return result

    def _failure(self, error: BaseException) -> Verdict:
        from harness._inputs.form_log import FailedCase
        from harness._run.verdicts import GapClosed

        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # the test may have closed it
                stream.flush()
        output = self.files.read_log()
        details = _trace(error) + (f"\noutput:\n{output}" if output else "")
        found: Verdict = {"message": _printable(headline(error)), "details": _printable(details)}
        if isinstance(error, FailedCase):
            found |= {"input": _printable(error.call), "form": error.form, "size": error.size}
        if isinstance(error, GapClosed):
            found["gap"] = error.gap.pattern
        return found


def _entry_of(item: Any) -> Entry:
    entry: Entry = item.function._entry
    return entry


def _forms_of(item: Any) -> dict[str, str]:
    trial = vars(item.function).pop("_trial", None)
    return trial.forms if trial else {}


def _listing(entry: Entry) -> Listing:
    gap: Listing = {"gap": entry.gap.pattern, "gap_reason": entry.gap.reason} if entry.gap else {}
    dtype = str(entry.params.get("dtype", "")).removeprefix("torch.")
    return {"id": entry.id, "op": str(entry.params.get("op", "")), "dtype": dtype, **gap}


def _trace(error: BaseException) -> str:
    """The traceback from the test's own frame on, without `run_test`, `execute` and its `_call`."""
    frames = start = error.__traceback__
    while frames is not None:
        code = frames.tb_frame.f_code
        if code.co_filename.startswith(_PACKAGE) and code.co_name in ("run_test", "execute", "_call"):
            start = frames.tb_next or frames
        frames = frames.tb_next
    return trace(error, start)


def _printable(text: str) -> str:
    """A lone surrogate would break the channel to the controller."""
    return text.encode(errors="backslashreplace").decode()
