"""The known gaps that would make a run pass."""

from __future__ import annotations

from harness._errors import GAP_CLOSED
from harness._report.results import FAILURES, Run
from harness._vendor import gaps


def to_gaps(run: Run) -> str:
    """Earlier gaps stay, with their reasons, unless this run has seen them pass."""
    closed = {
        result.id: result.gap
        for result in run.results
        if result.gap and result.message.startswith(GAP_CLOSED)
    }
    earlier = {result.id: [result.gap, result.gap_reason] for result in run.results if result.gap}
    reasons = {}
    for test_id, (pattern, reason) in (earlier | run.gaps_elsewhere).items():
        if test_id not in closed:  # a pattern that now matches too much is replaced by its remaining ids
            reasons[test_id if pattern in closed.values() else pattern] = reason
    for result in run.results:
        if result.outcome in FAILURES and result.id not in closed:
            reasons[result.id] = result.cause
    return gaps.render(reasons)
