"""A script that fails as one test does, and needs only torch and the vendor's package."""

from __future__ import annotations

import unittest
from collections.abc import Callable

from harness._errors import HarnessError, Mismatch, ReferenceFailed, headline, suggest, text_of
from harness._inputs.check import CaseCheck, CaseSkipped
from harness._inputs.form_log import FailedCase, forms_of
from harness._ranks.watchdog import watchdog
from harness._run.catalog import as_at_level, catalog
from harness._run.repro import op_case, recorded_test, vendor_source
from harness._run.repro.literals import Inexpressible
from harness._testing.entry import Entry
from harness._testing.execute import execute
from harness._testing.trial import Trial
from harness._vendor.device import DeviceHarness


def make_script(
    harness: DeviceHarness, tell: Callable[..., None], test_id: str, level: str, form: str | None
) -> None:
    entries = {entry.id: entry for entry in catalog(harness, rewriting=True)}
    if test_id not in entries:
        raise HarnessError(f"no test has the id {test_id!r}.{suggest(test_id, entries)}")
    (entry,) = as_at_level([entries[test_id]], level)
    if entry.ranks:
        raise HarnessError(f"{test_id} runs on several ranks, which one script cannot show")
    try:
        prelude = vendor_source.prelude(harness)
    except Inexpressible as why:
        raise HarnessError(f"no script can load the device: {why}") from None

    def script(symptom: str, body: str) -> str:
        comment = f"# {test_id} on {harness.device_type}\n# {ascii(symptom)[1:-1][:300]}"
        return f"{comment}\n{prelude}\n\n{body}"

    def before_case(check: CaseCheck) -> None:
        if form is not None and form not in forms_of(check.case):
            raise CaseSkipped(f"it has no input of the form {form}")
        try:
            tell(script=script("This call ends its process, or never returns.", op_case.body(check, None)))
        except Inexpressible:
            tell(script="")

    watchdog.restart()
    try:
        execute(harness, entry, Trial(entry.basic, before_case=before_case))
    except unittest.SkipTest as skip:
        tell(script="", remark=f"{test_id} is skipped: {text_of(skip)}")
    except ReferenceFailed as error:
        tell(script="", remark=f"{test_id} never reached the device: {error}")
    except BaseException as error:
        watchdog.restart()
        try:
            tell(script=script(headline(error), _body(harness, entry, error)), raises=_kind(error))
        except Inexpressible as why:
            tell(script="", remark=f"{test_id} fails ({headline(error)}), but no script can show it: {why}")
    else:
        where = f" on the form {form}" if form else ""
        tell(
            script="",
            remark=f"{test_id} does not fail{where} at the {level} level, so there is nothing to show",
        )


def _kind(error: BaseException) -> str:
    """The name of the exception that the script must end with."""
    raised = error.__cause__ if isinstance(error, FailedCase) else error
    return "AssertionError" if raised is None or isinstance(raised, Mismatch) else type(raised).__name__


def _body(harness: DeviceHarness, entry: Entry, error: BaseException) -> str:
    if isinstance(error, FailedCase) and isinstance(error.check, CaseCheck):
        return op_case.body(error.check, error)
    return recorded_test.body(harness, entry, error)
