"""The dtypes of each op's results under autocast to float16."""

from __future__ import annotations

import functools
from typing import Any

import torch

from tests.hardware import outcomes
from tests.hardware.probes import Questions, samples
from tests.hardware.targets import Target


def ask(target: Target, op: Any) -> Questions:
    if torch.float32 in op.supported_dtypes("cpu"):
        for name in ("float16", "float32"):
            yield name, functools.partial(_result_dtypes, target, samples.calls(op, getattr(torch, name), 3))


def _result_dtypes(target: Target, calls: list[samples.Call]) -> str:
    with torch.autocast(target.device, torch.float16):
        results = samples.tensors_in([call.to(target.device)() for call in calls])
    return " ".join(sorted({str(each.dtype) for each in results})) or outcomes.UNTRIED
