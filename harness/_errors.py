"""The harness's exceptions."""

from __future__ import annotations

import difflib
import re
import traceback
from collections.abc import Iterable
from types import TracebackType
from typing import Any

GAP_CLOSED = "a known gap passes"  # a symptom
NEEDS_EXTRA = "the harness needs {}, which is not installed: pip install 'fakeaccel[harness]'"

MAX_LINE = 1000  # characters of a message
_MAX_TRACE = 16_000
_VOLATILE = re.compile(
    r"(?<=\b0x)[\da-f]+\b|\b[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}\b|\b(?=[a-f]*\d)[\da-f]{8,}\b|(?<=/tmp)\w{6,}",
    re.IGNORECASE,
)


class HarnessError(Exception):
    """The harness was called or configured wrongly. It says nothing about the device's conformance."""


class Mismatch(AssertionError):
    """The device's result is not the expected one."""

    def __init__(self, symptom: str, detail: str = "") -> None:
        super().__init__(symptom, detail)
        self.symptom = symptom  # a few words that many failures may share
        self.detail = detail
        self.excuse = ""  # the reason of the known gap that covers it
        self.compared: tuple[Any, Any, tuple[float, float]] | None = None  # the tensors, and the tolerance

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args  # a device's tensor may not pickle

    def __str__(self) -> str:
        return f"{self.symptom}: {self.detail}" if self.detail else self.symptom


class ReferenceFailed(Exception):
    """CPU's side of a test raised, so that it says nothing about the device's kernels."""


class RankCrashed(Exception):
    """A rank's process died."""


class RankTimedOut(Exception):
    """A rank's process stopped answering."""


def text_of(error: BaseException) -> str:
    """`str(error)`, even if that raises."""
    try:
        return str(error)
    except BaseException:
        return "(its message cannot be printed)"


def headline(error: BaseException) -> str:
    """An exception in one line."""
    if error.__cause__ is not None and text_of(error).startswith("Failed to load the backend extension"):
        error = error.__cause__  # torch's own words say only that it was an entry point
    first = clip(next(iter(text_of(error).strip().splitlines()), ""), MAX_LINE)
    if isinstance(error, (Mismatch, HarnessError, ReferenceFailed)):
        return first
    return f"{type(error).__name__}: {first}" if first else type(error).__name__


def trace(error: BaseException, start: TracebackType | None = None) -> str:
    """A traceback of bounded length. A long message, such as a compiler's log, is cut before any frame is."""
    frames = start or error.__traceback__
    try:
        parts = traceback.format_exception(type(error), error, frames)
    except BaseException:  # an attribute of the exception raised
        parts = [*traceback.format_tb(frames), headline(error)]
    return clip("".join(clip(part, _MAX_TRACE * 3 // 8) for part in parts), _MAX_TRACE)


def clip(text: str, limit: int) -> str:
    """Text without its middle, if it is too long."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [... {len(text) - limit} characters ...] {text[-limit // 2 :]}"


def without_addresses(text: str) -> str:
    """A message without what differs between two runs of one fault: addresses, ids and temporary names."""
    return _VOLATILE.sub("...", text)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence, with its leading space, that offers the choice nearest to a misspelt word."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""
