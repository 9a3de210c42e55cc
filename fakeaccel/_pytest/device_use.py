"""Counting the tests that use the device, since a green run that never did proves nothing."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from fakeaccel._machine.state import channels

_FIELD = "fakeaccel_used_device"  # of a report, with which it travels from an xdist worker


class DeviceUse:
    def __init__(self, *, required: bool) -> None:
        self._required = required
        self._worked = False  # in the test that is running
        self._ran: set[str] = set()
        self._used: set[str] = set()

    def _note_work(self, *activity: object) -> None:
        self._worked = True
        self._stop_observing()

    def _stop_observing(self) -> None:
        for channel in (channels.alloc, *channels.work):
            channel.detach(self._note_work)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self._worked = False
        for channel in (channels.alloc, *channels.work):
            channel.attach(before=self._note_work)
        try:
            return (yield)
        finally:
            self._stop_observing()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        setattr(report, _FIELD, self._worked)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and (not report.skipped or hasattr(report, "wasxfail")):
            self._ran.add(report.nodeid)
            if getattr(report, _FIELD, False):
                self._used.add(report.nodeid)

    def _is_idle(self, config: pytest.Config) -> bool:
        runs_tests = not (config.option.collectonly or config.option.setuponly or config.option.setupplan)
        return runs_tests and not self._used and not hasattr(config, "workerinput")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._required and self._is_idle(session.config) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if not (self._ran or (self._required and self._is_idle(config))):
            return
        count = f"{len(self._used)} of {len(self._ran)} test{'s' * (len(self._ran) != 1)} used the device"
        if self._used:
            terminalreporter.write_line(f"fakeaccel: {count}")
            return
        level, colour = ("error", "red") if self._required else ("warning", "yellow")
        mend = "Give them the device, or add --fakeaccel-move"
        terminalreporter.write_line(
            f"fakeaccel: {level}: {count}, so this run has checked nothing on it. {mend}.", **{colour: True}
        )
