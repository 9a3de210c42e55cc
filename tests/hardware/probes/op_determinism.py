"""Which ops `torch.use_deterministic_algorithms` refuses."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from tests.hardware import outcomes
from tests.hardware.probes import Questions, op_dtypes, samples
from tests.hardware.targets import Target


def ask(target: Target, op: Any) -> Questions:
    calls = samples.calls(op, samples.usual_dtype(op))
    for direction in (op_dtypes.forward, op_dtypes.backward):
        yield direction.__name__, functools.partial(_strictly, functools.partial(direction, target, calls))


def _strictly(summary: Callable[[], str]) -> str:
    if summary() != outcomes.RUNS:
        return outcomes.UNTRIED
    torch.use_deterministic_algorithms(True)
    try:
        return summary().partition(" does not have a deterministic")[0]
    finally:
        torch.use_deterministic_algorithms(False)
