"""What a worker tells the controller. Plain values only, since they cross a process boundary."""

from __future__ import annotations

from typing import TypedDict


class Listing(TypedDict, total=False):
    """The fields of a `Result` that are known before its test runs."""

    id: str
    op: str
    dtype: str
    gap: str
    gap_reason: str


class Manifest(TypedDict, total=False):
    """What a worker collected: either `error`, or all the rest."""

    error: str
    about: dict[str, str]
    tests: dict[str, Listing]  # by pytest's node id
    gaps: dict[str, str]  # the reason of every pattern that matches a test
    gaps_elsewhere: dict[str, list[str]]  # pattern and reason, by the id of a test that does not run


class Verdict(TypedDict, total=False):
    """The fields of a `Result` that running its test sets."""

    outcome: str
    seconds: float
    reason: str
    message: str
    cause: str
    input: str
    form: str
    size: int
    forms: dict[str, str]
    gap: str
    details: str
