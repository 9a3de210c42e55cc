"""Going on after a misplaced operand: it is moved to the device of the others, as by `.to()`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from fakeaccel._findings.policy import unreported
from fakeaccel._identity import identity
from fakeaccel._machine.tensors import CPU
from fakeaccel._ops import library, placement, recovered_graphs, writes
from fakeaccel._ops.placement import Place, tensors_in
from fakeaccel._profiles.profile import MATMULS

# The kernels behind the ops that autocast narrows, and behind their gradients.
_NARROWED = {
    *(*MATMULS, "mv", "addr"),
    *("convolution", "convolution_backward", "_prelu_kernel", "_prelu_kernel_backward"),
}


def run_moved(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Report a kernel's call that mixes devices, and make it again on one. What it writes is copied back."""
    placement.report_mismatch(op, args, kwargs)
    recovered_graphs.note_node(writes=op._schema.is_mutable)
    with torch._C.DisableTorchFunction():
        return _run_on_one_device(op, args, kwargs)


@functools.cache
def _rules_of(op: OpOverload) -> tuple[dict[str, Place], set[str]]:
    """Where each argument may be, and which of them are written."""
    written = {each.name for each in op._schema.arguments if writes.may_write(op, each)}
    names = [each.name for each in op._schema.arguments]
    return {name: placement.place_of(op, name, name in written) for name in names}, written


def _run_on_one_device(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    named, (places, writable) = library.by_name(op, args, kwargs), _rules_of(op)
    written = [name for name in named if name in writable]
    device = _home([named[name] for name in written], named)
    with unreported("sync"):
        moved = {name: _moved(value, device, places[name]) for name, value in named.items()}
    if op._opname in _NARROWED and not written and (dtype := _autocast_dtype(named, device)):
        moved = {name: each.to(dtype) if _is_float32(each) else each for name, each in moved.items()}
    result = _call(op, moved, len(args))
    if not written:
        return result
    originals = _copy_back([named[name] for name in written], [moved[name] for name in written])
    return pytree.tree_map(lambda each: originals.get(id(each), each), result)


def _copy_back(given: list[object], moved: list[object]) -> dict[int, Tensor]:
    """Returns each original, by the id of its copy."""
    originals = {}
    with unreported("sync"), torch._C._AutoDispatchBelowADInplaceOrView():
        for original, copy in zip(tensors_in(given), tensors_in(moved), strict=True):
            if copy is not original:
                originals[id(copy)] = original
                if original.shape != copy.shape:
                    original.resize_(copy.shape)
                original.copy_(copy)
    return originals


def run_together(
    op: OpOverload, recipe: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run a composite's recipe, after the mismatch of its tensors has been reported."""
    recovered_graphs.note_node()
    named = library.by_name(op, args, kwargs)
    device = _home([], named)
    with unreported("sync"):
        moved = {
            name: value if name == "batch_sizes" else _moved(value, device, Place.DEVICE)
            for name, value in named.items()
        }
    return _call(recipe, moved, len(args))


def fetched(op: OpOverload, argument: str, tensor: Tensor) -> Tensor:
    """Report an argument that the op takes only on the CPU, and return a copy there."""
    placement.report_not_on_host(op, argument, tensor)
    recovered_graphs.note_node()
    with unreported("sync"):
        return tensor.cpu()


def _call(function: Callable[..., Any], named: dict[str, Any], positional: int) -> Any:
    items = list(named.items())
    return function(*(value for _, value in items[:positional]), **dict(items[positional:]))


def _home(written: Sequence[object], named: dict[str, Any]) -> torch.device:
    """The device of what is written, or else that of most operands."""
    for values in (written, list(named.values())):
        if devices := [each.device for each in tensors_in(values) if not (each.is_cpu or each.is_meta)]:
            return max(devices, key=devices.count)
    generators = [each.device for each in named.values() if isinstance(each, torch.Generator)]
    return next(filter(identity.is_ours, generators), torch.device(identity.name))


def _autocast_dtype(named: dict[str, Any], device: torch.device) -> torch.dtype | None:
    """The dtype to which autocast has narrowed the operands on the device, while it left the others alone."""
    nesting = torch.autocast_increment_nesting()  # autocast is off while it runs an op, but is still entered
    torch.autocast_decrement_nesting()
    if not (nesting > 1 or recovered_graphs.is_in_recovered_node()):
        return None
    dtypes = {each.dtype for each in tensors_in(list(named.values())) if each.device == device}
    return next(iter(dtypes & {torch.float16, torch.bfloat16}), None)


def _moved(value: Any, device: torch.device, place: Place) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_moved(each, device, place) for each in value)
    if not isinstance(value, Tensor):
        return value
    if value.is_cpu and (place is Place.ANYWHERE or (place is Place.DEVICE_OR_SCALAR and not value.dim())):
        return value
    device = CPU if place is Place.HOST else device
    return value if value.device == device else value.to(device)


def _is_float32(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.float32
