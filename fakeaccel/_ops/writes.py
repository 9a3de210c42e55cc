"""Which arguments a kernel writes, where its schema is wrong about that."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._ops import OpOverload

from fakeaccel._machine.memory import Region
from fakeaccel._machine.regions import region_of
from fakeaccel._ops import library

# Given a call's arguments by name, those that it only reads this time.
Unwritten = Callable[[Mapping[str, Any]], list[Any]]

# These update the running statistics without saying so.
_ALSO_WRITE = {
    "native_batch_norm",
    "batch_norm_update_stats",
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
}


def is_declared(argument: torch._C.Argument) -> bool:
    return bool(argument.alias_info and argument.alias_info.is_write)


def may_write(op: OpOverload, argument: torch._C.Argument) -> bool:
    return is_declared(argument) or (op._opname in _ALSO_WRITE and argument.name.startswith("running_"))


def _statistics(given: Mapping[str, Any]) -> list[Any]:
    return [] if given["training"] else [given.get("running_mean"), given.get("running_var")]


def _gradients(given: Mapping[str, Any]) -> list[Any]:
    """A fused optimizer writes them only to unscale them."""
    return list(given["grads"]) if given.get("grad_scale") is None else []


_UNWRITTEN: dict[str, Unwritten] = {
    **dict.fromkeys(("native_batch_norm", "_native_batch_norm_legit"), _statistics),
    **dict.fromkeys(("_fused_adagrad_", "_fused_adam_", "_fused_adamw_", "_fused_sgd_"), _gradients),
}


def depends_on_call(op: OpOverload) -> bool:
    return op._opname in _UNWRITTEN


def demote_unwritten(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], reads: list[Region], writes: list[Region]
) -> None:
    """Move from `writes` to `reads` the regions that this call leaves as they are."""
    for tensor in _UNWRITTEN[op._opname](library.by_name(op, args, kwargs)):
        if tensor is not None and (region := region_of(tensor)) in writes:
            writes.remove(region)
            reads.append(region)
