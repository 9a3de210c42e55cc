"""The ops that touch only the elements of their first argument that an index selects."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from fakeaccel._machine.memory import Region
from fakeaccel._machine.selection import Selection
from fakeaccel._machine.state import local

_MAX_INDICES = 2**14  # beyond this, the op counts as touching its whole argument
_aten = torch.ops.aten


class Selector(NamedTuple):
    read: Callable[..., torch.Tensor]  # an op that reads the same elements
    arguments: int  # how many after the first it shares with this op, of which the last is the index


_SELECTORS = {
    **dict.fromkeys(("index", "_index_put_impl_"), Selector(_aten.index.Tensor, 1)),
    **dict.fromkeys(("take", "put_"), Selector(_aten.take.default, 1)),
    **dict.fromkeys(
        ("index_select", "index_copy_", "index_add_", "index_fill_", "index_reduce_"),
        Selector(_aten.index_select.default, 2),
    ),
    **dict.fromkeys(
        ("gather", "scatter_", "scatter_add_", "scatter_reduce_"), Selector(_aten.gather.default, 2)
    ),
}


def selector_of(op: OpOverload) -> Selector | None:
    return _SELECTORS.get(op._opname)


def select(selector: Selector, hosts: list[Any], regions: list[Region]) -> Selection | None:
    """What a call selects from the one of `regions` that is its first argument, if that can matter."""
    context = local.context
    if len(context.streams) == len(context.default_streams) or len(hosts) <= selector.arguments:
        return None
    *others, index = hosts[1 : 1 + selector.arguments]
    indices = index if isinstance(index, list) else [index]
    if not regions or sum(each.numel() for each in indices if each is not None) > _MAX_INDICES:
        return None
    copies = [each if each is None else each.clone() for each in indices]
    arguments = *others, copies if isinstance(index, list) else copies[0]
    return Selection(
        regions[0].allocation, regions[0].geometry, functools.partial(_pick, selector.read, arguments)
    )


def _pick(
    read: Callable[..., torch.Tensor], arguments: tuple[Any, ...], tensor: torch.Tensor
) -> torch.Tensor:
    return read(tensor, *arguments)
