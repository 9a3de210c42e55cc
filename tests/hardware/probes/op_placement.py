"""Which arguments of each op may be on the CPU while the others are on the device.

A question is named for a call, an argument and a form. The argument is an aten op's name for it, or its
place among a public function's tensors.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from tests.hardware import outcomes
from tests.hardware.probes import Questions, samples
from tests.hardware.targets import Target

# By name: whether the argument is 0-dim, and whether it is the only one on the device, or on the CPU.
FORMS = {
    "cpu": (False, False),
    "cpu_scalar": (True, False),
    "alone": (False, True),
    "alone_scalar": (True, True),
}


def ask(target: Target, op: Any) -> Questions:
    groups = {"call": samples.calls(op, samples.usual_dtype(op))}
    groups |= {f"aten.{name}": calls for name, calls in samples.aten_calls(op).items()}
    for label, calls in groups.items():
        uses: dict[str, list[tuple[samples.Call, int]]] = {}
        for call in calls:
            call = call.to("cpu")
            if len(call.tensors) > 1:
                for position, argument in _arguments(call).items():
                    uses.setdefault(argument, []).append((call, position))
        for (argument, cases), form in itertools.product(uses.items(), FORMS):
            if form != "alone" or len(uses) > 2:  # with two, that is the other one on the CPU
                yield f"{label}/{argument}/{form}", functools.partial(_try, target, cases, *FORMS[form])


def _arguments(call: samples.Call) -> dict[int, str]:
    """The name of each tensor to move, by its place. The last of a list stands for the list."""
    if not isinstance(call.function, torch._ops.OpOverload):
        return {position: str(position) for position in range(min(len(call.tensors), 6))}
    named = dict(zip((each.name for each in call.function._schema.arguments), call.args, strict=False))
    names, count = {}, 0
    for name, value in (named | call.kwargs).items():
        if tensors := samples.tensors_in(value):
            count += len(tensors)
            names[count - 1] = name
    return names


def _try(target: Target, cases: list[tuple[samples.Call, int]], scalar: bool, alone: bool) -> str:
    """The outcome for the first case that runs with all its tensors on the device."""
    # A sample in which the others have dimensions says more than one made of scalars.
    for call, position in sorted(cases, key=lambda case: sum(not each.dim() for each in case[0].tensors)):
        tensor = call.tensors[position]
        if scalar and tensor.dim() and tensor.numel() and _may_shrink(call, tensor):
            call = _replace(call, position, tensor.flatten()[0])
        if scalar != (call.tensors[position].dim() == 0):
            continue
        try:
            call.to("cpu")()  # CUDA answers some bad shapes with an assertion
            call.to(target.device)()
        except Exception:
            continue
        rest, this = ("cpu", target.device) if alone else (target.device, "cpu")
        result = _replace(call.to(rest), position, call.tensors[position].to(this, copy=True))()
        on_cpu = [each.is_cpu for each in samples.tensors_in(result)]
        return f"{outcomes.RUNS} on the cpu" if on_cpu and all(on_cpu) else outcomes.RUNS
    return outcomes.UNTRIED


def _may_shrink(call: samples.Call, tensor: Tensor) -> bool:
    """Most backward kernels trust the sizes that they are given, and would read out of bounds."""
    op = call.function
    trusting = isinstance(op, torch._ops.OpOverload) and "backward" in op._opname
    return tensor.layout is torch.strided and (not trusting or torch.Tag.pointwise in op.tags)


def _replace(call: samples.Call, position: int, tensor: Tensor) -> samples.Call:
    counter = itertools.count()
    return call.map(lambda each: tensor if isinstance(each, Tensor) and next(counter) == position else each)
