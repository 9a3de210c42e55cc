"""One call's arguments, apart from any device."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from harness._inputs.operands import CPU, Operand
from harness._testing.compare import show


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands among the arguments for an operand."""

    index: int

    def __repr__(self) -> str:
        return f"t{self.index}"


class _Device:
    def __repr__(self) -> str:
        return "device"


DEVICE = _Device()  # stands for the device under test
_CONTAINERS = (tuple, list, dict)
_MAX_ARGUMENTS = 500  # characters


# These two run several times for each case, so they call themselves only for a container.
def map_leaves(fn: Callable[[Any], object], tree: Any) -> Any:
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([map_leaves(fn, item) if type(item) in _CONTAINERS else fn(item) for item in tree])
    if kind is dict:
        return {key: map_leaves(fn, item) for key, item in tree.items()}
    return fn(tree)


def leaves(tree: object) -> list[Any]:
    if not isinstance(tree, _CONTAINERS):
        return [tree]
    found = []
    for item in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(item, _CONTAINERS):
            found += leaves(item)
        else:
            found.append(item)
    return found


@dataclasses.dataclass(frozen=True)
class Case:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: tuple[Operand, ...]
    form: str = "plain"  # what is awkward about it
    fn: Callable[..., object] | None = None  # in place of the subject's function
    differentiable_part: Callable[[object], object] | None = None  # of the result
    finite_only: bool = False  # whether what becomes of NaN and infinity is left to the device
    targets: tuple[int, ...] = ()  # the operands that the call is meant to write
    bare: bool = False  # whether its operands are copied as they are, with no layout and no guard values

    @classmethod
    def of(cls, args: Sequence[object], kwargs: Mapping[str, object] | None = None, **fields: Any) -> Case:
        """A case from arguments on CPU. Where one names CPU, it will name the device."""
        operands: list[Operand] = []

        def abstract(leaf: object) -> object:
            if isinstance(leaf, torch.Tensor):
                operands.append(Operand.like(leaf))
                return Slot(len(operands) - 1)
            return DEVICE if isinstance(leaf, (str, torch.device)) and leaf in ("cpu", CPU) else leaf

        args, kwargs = map_leaves(abstract, (tuple(args), dict(kwargs or {})))
        return cls(args, kwargs, tuple(operands), **fields)

    def replace(self, **changes: Any) -> Case:
        return Case(**vars(self) | changes)  # `dataclasses.replace` takes twice as long

    def with_operands(self, changed: Mapping[int, Operand], form: str, **changes: Any) -> Case:
        operands = tuple(changed.get(index, operand) for index, operand in enumerate(self.operands))
        return self.replace(operands=operands, form=form, **changes)

    def bind(self, tensors: Sequence[torch.Tensor], device: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def concrete(leaf: object) -> object:
            return tensors[leaf.index] if type(leaf) is Slot else device if leaf is DEVICE else leaf

        return map_leaves(concrete, self.args), map_leaves(concrete, self.kwargs) if self.kwargs else {}

    @property
    def size(self) -> int:
        return sum(operand.size for operand in self.operands)

    def describe(self, name: str, *, values: bool = True) -> str:
        """The call, and then each tensor in it."""
        arguments = [*map(repr, self.args), *(f"{key}={arg!r}" for key, arg in self.kwargs.items())]
        lines = [f"{name}({', '.join(arguments)[:_MAX_ARGUMENTS]})"]
        for index, operand in enumerate(self.operands):
            lines.append(
                f"  t{index}: {operand.summary}"
                + (f" = {show(operand.effective_values())}" if values else "")
            )
        return "\n".join(lines)
