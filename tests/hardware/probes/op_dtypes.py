"""Which dtypes each op takes, forward and backward."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from tests.hardware import outcomes
from tests.hardware.probes import Questions, samples
from tests.hardware.targets import Target

DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"),
    *("complex32", "complex64", "complex128"),
)


def ask(target: Target, op: Any) -> Questions:
    for name in DTYPES:
        calls = samples.calls(op, getattr(torch, name))
        yield name, functools.partial(forward, target, calls)
        if any(each.requires_grad for call in calls for each in call.tensors):
            yield f"{name}.backward", functools.partial(backward, target, calls)


def forward(target: Target, calls: list[samples.Call]) -> str:
    return _summary([call.to(target.device) for call in calls])


def backward(target: Target, calls: list[samples.Call]) -> str:
    passes = []
    for call in calls:
        try:
            passes.append(samples.backward_of(call.to(target.device, differentiable=True)))
        except Exception:
            continue
    return _summary([each for each in passes if each])


def _summary(calls: list[Callable[[], object]]) -> str:
    errors = []
    for call in calls:
        try:
            call()
        except Exception as error:
            errors.append(outcomes.of_error(error))
    if not errors:
        return outcomes.RUNS if calls else outcomes.UNTRIED
    return errors[0] if len(errors) == len(calls) else f"sometimes {errors[0]}"
