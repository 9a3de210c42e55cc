"""Calls from torch's OpInfo database. They are made on the CPU, so that every device gets the same."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo.core import OpInfo
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

_KINDS = ("unary", "binary", "pointwise", "reduce", "other")
_ENTRIES = itertools.chain(database.op_db, *(getattr(database, f"foreach_{kind}_op_db") for kind in _KINDS))
# The jiterator's entries compile CUDA source.
OPS: dict[str, OpInfo] = {op.full_name: op for op in _ENTRIES if not op.name.startswith("jiterator")}
_NAMES = {op.name for op in OPS.values()}
_SAMPLES = 6


@dataclasses.dataclass(frozen=True)
class Call:
    function: Any  # a public function, or an aten op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def map(self, change: Callable[[Any], Any]) -> Call:
        return Call(self.function, *_map(change, (self.args, self.kwargs)))

    def to(self, device: str, *, differentiable: bool = False) -> Call:
        """The same call with copies of its tensors, on `device`."""

        def move(value: Any) -> Any:
            if isinstance(value, Tensor):
                copy = value.detach().to(device, copy=True)
                return copy.requires_grad_() if differentiable and value.requires_grad else copy
            return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value

        return self.map(move)


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_map(change, each) for each in value)
    if type(value) is dict:
        return {key: _map(change, each) for key, each in value.items()}
    return change(value)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def usual_dtype(op: OpInfo) -> torch.dtype:
    supported = op.supported_dtypes("cpu")
    usual = (torch.float32, torch.int64, torch.complex64, torch.bool)
    return next((each for each in usual if each in supported), torch.float32)


def calls(op: OpInfo, dtype: torch.dtype, limit: int = _SAMPLES) -> list[Call]:
    """A few of the entry's samples, evenly spread. Empty tensors are left out: they reach no kernel."""
    differentiable = op.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    found = []
    torch.manual_seed(0)
    with warnings.catch_warnings(), contextlib.suppress(Exception):  # some dtypes have no samples
        warnings.simplefilter("ignore")
        for sample in itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=differentiable), 200):
            call = Call(op.op, (sample.input, *sample.args), sample.kwargs)
            if all(each.numel() for each in call.tensors):
                found.append(call)
    return found[:: -(-len(found) // limit)] if found else []


def backward_of(call: Call) -> Callable[[], object] | None:
    """Make the call, and give its backward pass, if it has one."""
    results = [each for each in tensors_in(call()) if each.requires_grad]
    leaves = [each for each in call.tensors if each.requires_grad]
    if not (results and leaves):
        return None
    seeds = [torch.ones_like(each) if each.layout is torch.strided else each.detach() for each in results]
    return functools.partial(
        torch.autograd.grad, results, leaves, seeds, allow_unused=True, retain_graph=True
    )


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(op, tuple(args), kwargs or {})
        before = call.map(lambda each: each.detach().clone() if isinstance(each, Tensor) else each)
        result = call()
        self.calls.append(before)
        return result


def aten_calls(op: OpInfo) -> dict[str, list[Call]]:
    """The calls that the entry makes of aten ops: forward, backward, in place and with `out=`.

    An op that has an entry of its own is left to that entry.
    """
    recorder = _Recorder()
    for call in calls(op, usual_dtype(op)):
        for form in _forms(op, call):
            with warnings.catch_warnings(), contextlib.suppress(Exception), recorder:
                warnings.simplefilter("ignore")
                form()
    found: dict[str, list[Call]] = {}
    for call in recorder.calls:
        name = call.function._opname.removesuffix("_")
        own = name == op.name or name not in _NAMES
        if own and call.function.namespace == "aten" and not call.function.is_view and name != "_to_copy":
            found.setdefault(call.function.name().removeprefix("aten::"), []).append(call)
    return {name: each[:: -(-len(each) // _SAMPLES)] for name, each in found.items()}


def _forms(op: OpInfo, call: Call) -> Iterator[Callable[[], object]]:
    differentiable, plain = call.to("cpu", differentiable=True), call.to("cpu")
    yield lambda: (backward_of(differentiable) or tuple)()
    if op.supports_out:
        yield lambda: plain.function(*plain.args, **plain.kwargs, out=plain())
    if op.inplace_variant is not None:
        yield Call(op.inplace_variant, plain.args, plain.kwargs)
