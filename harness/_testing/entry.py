"""One test of one device."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from harness._testing.suite import Params, Suite
from harness._testing.trial import Trial
from harness._vendor.gaps import Gap


@dataclasses.dataclass(slots=True)
class Entry:
    """One test. An id means the same test at the quick and full levels, and a plain part of it at basic."""

    id: str
    suite: type[Suite]
    method: str
    params: Params
    ranks: int  # 0 for a test that needs none
    quick: bool
    gaps: Sequence[Gap] = ()  # all that match it
    basic: bool = False  # whether it runs as at the basic level

    @property
    def gap(self) -> Gap | None:
        """The known gap that covers the whole test. Of two, the first counts."""
        return next((gap for gap in self.gaps if not gap.forms), None)

    def trial(self) -> Trial:
        return Trial(self.basic, {form: gap for gap in reversed(self.gaps) for form in gap.forms})
