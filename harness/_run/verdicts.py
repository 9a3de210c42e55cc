"""Running one test, and judging what it did against the known gaps."""

from __future__ import annotations

import signal
import unittest

import pytest

from harness._errors import GAP_CLOSED, MAX_LINE, Mismatch, clip, text_of
from harness._run import torch_faults
from harness._testing.entry import Entry
from harness._testing.execute import execute
from harness._testing.trial import Trial
from harness._vendor.device import DeviceHarness
from harness._vendor.gaps import Gap


class GapClosed(Mismatch):
    def __init__(self, gap: Gap) -> None:
        super().__init__(GAP_CLOSED, f"remove {gap.pattern!r} from {gap.origin}, or narrow it")
        self.gap = gap


class Escaped(Exception):
    """Carries an exception that would have ended pytest. It is the `__cause__`."""


def run_test(harness: DeviceHarness, entry: Entry, trial: Trial) -> None:
    """Return or raise as a test of pytest does."""
    try:
        execute(harness, entry, trial)
    except unittest.SkipTest as skip:
        pytest.skip(clip(text_of(skip), MAX_LINE))
    except (pytest.skip.Exception, pytest.xfail.Exception):
        raise
    except BaseException as error:
        # A worker ignores Ctrl-C, so there it is the test that raised this.
        if isinstance(error, KeyboardInterrupt) and signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            raise
        excuse = error.excuse if isinstance(error, Mismatch) else ""
        if excuse and not entry.gap:
            _check_form_gaps(entry, trial)
        if reason := entry.gap.reason if entry.gap else excuse or torch_faults.explain(entry.id, error):
            raise pytest.xfail.Exception(reason) from error
        if isinstance(error, (KeyboardInterrupt, pytest.exit.Exception)):
            raise Escaped from error
        raise
    if entry.gap and not entry.basic:  # the gap may lie in what the basic level does not try
        raise GapClosed(entry.gap)
    _check_form_gaps(entry, trial)


def _check_form_gaps(entry: Entry, trial: Trial) -> None:
    """A wildcard excuses a form wherever it fails. A gap that names this very test must be true of it."""
    for gap in () if entry.basic else entry.gaps:
        outcomes = {trial.forms.get(form) for form in gap.forms}
        if gap.ids == entry.id and "passed" in outcomes and "known_gap" not in outcomes:
            raise GapClosed(gap)
