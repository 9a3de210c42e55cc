"""One test of one device."""

from __future__ import annotations

import dataclasses

from harness._testing.suite import Params, Suite
from harness._vendor.gaps import Gap


@dataclasses.dataclass(slots=True)
class Entry:
    """One test. The level only chooses among entries: an id means the same test at either."""

    id: str
    suite: type[Suite]
    method: str
    params: Params
    ranks: int  # 0 for a test that needs none
    quick: bool
    gap: Gap | None = None
