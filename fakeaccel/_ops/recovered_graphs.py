"""Backward through an op whose operands were moved.

The move is made in the kernel, below autograd, so the op's node has saved the tensors where they were, and
owes each a gradient on its own device.
"""

from __future__ import annotations

import array
import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils import _pytree as pytree

from fakeaccel._findings.policy import unreported
from fakeaccel._machine.state import local
from fakeaccel._machine.stream_history import next_sequence_nr

_REMEMBERED = 2**16  # nodes back from the newest
_NEIGHBOURS = 4

Gradients = tuple[Tensor | None, ...]


class _RecoveredNodes:
    """Their sequence numbers, in a table of fixed size: a node does not exist yet when its kernel runs."""

    def __init__(self) -> None:
        self._numbers = array.array("q", [-1]) * _REMEMBERED

    def add(self, number: int) -> None:
        self._numbers[number % _REMEMBERED] = number

    def __contains__(self, node: Any) -> bool:
        number: int = node._sequence_nr()
        return self._numbers[number % _REMEMBERED] == number


def note_node(*, writes: bool = False) -> None:
    """Note the node of the running op, if it has one. It is among the last few, and others do no harm.

    Autograd may have made more since: for a clone of what the op overwrites, or for a stale view. A write
    to a view gets its node only afterwards.
    """
    for number in range(max(next_sequence_nr() - _NEIGHBOURS, 0), next_sequence_nr() + writes):
        local.context.parts[_RecoveredNodes].add(number)


def any_recovered() -> bool:
    return local.context.parts.get(_RecoveredNodes) is not None


def is_in_recovered_node() -> bool:
    """Whether a mismatch now is only the echo of one in the forward pass."""
    node = torch._C._current_autograd_node()
    return node is not None and any_recovered() and node in local.context.parts[_RecoveredNodes]


@contextlib.contextmanager
def gradients_moved(roots: Sequence[Tensor | GradientEdge]) -> Iterator[None]:
    """Around a backward pass from `roots`."""
    with contextlib.ExitStack() as stack:
        if recovered := local.context.parts.get(_RecoveredNodes):
            for node in _nodes(roots):
                if node in recovered and (crossing := _Crossing(node)).is_needed:
                    stack.enter_context(node.register_prehook(crossing.excuse))
                    stack.enter_context(node.register_hook(crossing.move))
                    stack.enter_context(node.register_hook(crossing.reveal))
        yield


def _nodes(roots: Sequence[Tensor | GradientEdge]) -> set[Any]:
    with torch._C.DisableTorchFunction():
        pending: list[Any] = [each.node if isinstance(each, GradientEdge) else each.grad_fn for each in roots]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
    return seen


class _RunningCrossing(threading.local):
    node: int | None = None  # its sequence number
    first_device: torch.device | None = None  # of its inputs


_crossing = _RunningCrossing()


class _Crossing:
    """The hooks that take the gradients of one node to the devices of its inputs.

    The engine refuses a gradient on another device before any hook sees it, unless it is a subclass with
    a dispatch of its own. It also refuses a hook's result that is not on the device of what the hook got.
    """

    def __init__(self, node: Any) -> None:
        self._devices = [each and each._input_metadata[at].device for each, at in node.next_functions]
        own = {each.device for each in node._input_metadata}
        self.is_needed = len(own.union(filter(None, self._devices))) > 1
        self._moved: list[tuple[Tensor, Tensor]] = []

    def excuse(self, gradients: Gradients) -> Gradients:
        _crossing.node = torch._C._current_autograd_node()._sequence_nr()
        _crossing.first_device = next(filter(None, self._devices), None)
        return tuple(each if each is None else each.as_subclass(_Excused) for each in gradients)

    def move(self, results: Gradients, _: Gradients) -> Gradients:
        _crossing.node = None
        with unreported("sync"):
            return tuple(map(self._disguised, results, self._devices))

    def _disguised(self, gradient: Tensor | None, device: torch.device | None) -> Tensor | None:
        if gradient is None:
            return None
        plain = torch.ops.aten.alias.default(gradient) if type(gradient) is _Excused else gradient
        if device is None or plain.device == device:
            return plain
        moved = plain.to(device)
        self._moved.append((moved, moved.data))
        moved.data = plain.data
        return moved

    def reveal(self, results: Gradients, _: Gradients) -> None:
        while self._moved:
            gradient, values = self._moved.pop()
            gradient.data = values


class _Excused(Tensor):
    """A gradient inside a recovered node, or one computed from it there."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch._C._DisableTorchDispatch():
            result = func(*args, **(kwargs or {}))
            if (node := torch._C._current_autograd_node()) is None or node._sequence_nr() != _crossing.node:
                return result
            return pytree.tree_map_only(Tensor, _excused, result)


def _excused(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:  # no subclass can hold it, and only an embedding's table gets one
        with unreported("sync"):
            return tensor.to(_crossing.first_device)
    return tensor if type(tensor) is _Excused else Tensor._make_subclass(_Excused, tensor)
