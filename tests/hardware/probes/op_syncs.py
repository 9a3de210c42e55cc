"""Which ops make the host wait, as public functions and as the aten ops under them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tests.hardware import outcomes
from tests.hardware.probes import Questions, samples
from tests.hardware.targets import RETURNS, Target


def ask(target: Target, op: Any) -> Questions:
    def forward(call: samples.Call) -> Callable[[], object]:
        return call.to(target.device)

    def backward(call: samples.Call) -> Callable[[], object] | None:
        return samples.backward_of(call.to(target.device, differentiable=True))

    calls = samples.calls(op, samples.usual_dtype(op))
    yield "forward", functools.partial(_summary, target, forward, calls)
    yield "backward", functools.partial(_summary, target, backward, calls)
    for name, made in samples.aten_calls(op).items():
        if not name.endswith(("out", "_")):
            yield f"aten.{name}", functools.partial(_summary, target, forward, made[::2])


def _summary(target: Target, prepare: Callable[[samples.Call], Any], calls: list[samples.Call]) -> str:
    seen = []
    for call in calls:
        try:
            if prepared := prepare(call):
                seen.append(target.host_wait(prepared))
        except Exception:
            continue  # op_dtypes says what is refused
    waits = sorted(each for each in seen if each != RETURNS)
    if not waits:
        return RETURNS if seen else outcomes.UNTRIED
    return waits[0] if len(waits) == len(seen) else f"sometimes {waits[0]}"
