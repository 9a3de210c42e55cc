"""What a probe saw, as one line of text: a verdict, then perhaps a colon and the details."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable

Outcome = str | dict[str, str]  # a probe may answer several questions at once

RUNS, RAISES, RACES, HANGS, CRASHES = "runs", "raises", "races", "hangs", "crashes"
LOST = "loses the device"
UNTRIED = "untried"  # the probe's own set-up does not work on this device

_WORDS = 200


def attempt(call: Callable[[], object]) -> Outcome:
    """The outcome of a call that returns what it saw, or None if all it shows is that it runs."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = call()
    except Exception as error:
        return of_error(error)
    if isinstance(result, dict):
        return {str(key): str(value) for key, value in result.items()}
    return RUNS if result is None else str(result).replace("torch.", "")


def of_error(error: Exception) -> str:
    name = type(error).__name__
    if name == "StreamRaceError":
        return RACES
    if name == "DeadlockError":
        return HANGS
    words = re.sub(r"\S*/(\w+\.(cpp|cu|cuh|h|hpp))\b", r"\1", str(error).strip().partition("\n")[0])
    return f"{RAISES}: {name}: {words[:_WORDS]}"


def verdict(outcome: str) -> str:
    return outcome.partition(": ")[0]
