"""What one run of a test is told about the forms of its inputs, and what it finds out about them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from harness._vendor.gaps import Gap


@dataclasses.dataclass(slots=True)
class Trial:
    basic: bool = False  # whether to try plain contiguous inputs and values alone
    excused: Mapping[str, Gap] = dataclasses.field(default_factory=dict)  # by form
    forms: dict[str, str] = dataclasses.field(default_factory=dict)  # the outcome of each form
    before_case: Callable[..., None] | None = (
        None  # gets each case's check, which the process may not survive
    )
