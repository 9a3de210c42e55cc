"""A pytest session as a run: its workers' findings make one summary, and decide its exit status."""

from __future__ import annotations

import argparse
import json
from collections.abc import Generator
from typing import Any

import pytest

from fakeaccel._findings import project
from fakeaccel._findings.policy import policy
from fakeaccel._findings.runs import Run
from fakeaccel._reports import endings
from fakeaccel._reports.outputs import Outputs
from fakeaccel._reports.session import Outcome, Session

_RECORDS = "fakeaccel"  # in what a worker sends back


def start(config: pytest.Config, options: argparse.Namespace, keep_going: object) -> None:
    """Call it before the device is installed. Unless asked for more, pytest joins a run that it is in."""
    outputs = Outputs(options.fakeaccel_report, options.fakeaccel_baseline, options.fakeaccel_write_baseline)
    if outputs or keep_going or not (policy.run or Run.inherited()):
        config.pluginmanager.register(
            _Run(config, outputs, bool(outputs or keep_going)), "fakeaccel-findings"
        )


class _Run:
    def __init__(self, config: pytest.Config, outputs: Outputs, is_asked_for: bool) -> None:
        self._session = Session(project.load(project.find_root(config.rootpath)), outputs)
        self._outcome = Outcome("", False)
        self._collection_failed = False
        config.add_cleanup(self._session.close)
        if is_asked_for:
            config.add_cleanup(self._abandon)  # as when a conftest.py cannot be imported
            config.add_cleanup(endings.saved_at_sigterm.apply(self._cut_short).undo)
            config.add_cleanup(endings.saved_at_os_exit.apply(lambda status: self._cut_short()).undo)

    def pytest_configure(self, config: pytest.Config) -> None:
        if hasattr(config, "workerinput"):  # xdist says so only after conftest.py has run
            self._session.defer()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._session.run.extend(json.loads(getattr(node, "workeroutput", {}).get(_RECORDS, "[]")))

    def _abandon(self) -> None:
        self._cut_short()

    def _cut_short(self) -> bool:
        return not self._session.finish(complete=False).failed

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._collection_failed |= report.failed

    @pytest.hookimpl(trylast=True)  # after xdist has ended its workers
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output[_RECORDS] = json.dumps(list(self._session.run.read()))  # those of another machine
            return
        ran_all = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        stopped = session.shouldfail or session.shouldstop or session.config.option.collectonly
        self._outcome = self._session.finish(complete=ran_all and not (stopped or self._collection_failed))
        if self._outcome.failed and session.exitstatus in (0, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_sessionfinish")
    def pytest_sessionfinish_last(self, session: pytest.Session) -> Generator[None, None, None]:
        """After pytest's own last line, which may be green. `--no-summary` must not hide why it fails."""
        yield
        if self._outcome.text and (terminal := session.config.pluginmanager.get_plugin("terminalreporter")):
            terminal.write_sep("=", "fakeaccel", red=self._outcome.failed)
            terminal.write_line(self._outcome.text)
