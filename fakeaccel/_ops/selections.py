"""The ops that touch only the elements of their first argument that an index selects."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._ops import OpOverload

from fakeaccel._bridge.profiling import unrecorded
from fakeaccel._machine.memory import Array, Region
from fakeaccel._machine.selection import Coordinates, Integers, Selection
from fakeaccel._machine.state import local

_MAX_INDICES = 2**14  # beyond this, the op counts as touching its whole argument


class Selector(NamedTuple):
    locate: Callable[..., Coordinates]  # given the shape of the first argument, and those that follow
    arguments: int  # how many it takes after the first, of which the last is the index


def _by_tensors(shape: tuple[int, ...], indices: list[torch.Tensor | None]) -> Coordinates:
    along: list[Integers | None] = []
    for index in indices:
        if index is None:
            along.append(None)
        elif index.dtype in (torch.bool, torch.uint8):
            along += _array(index).nonzero()
        else:
            along.append(_integers(index))
    return {dim: positions for dim, positions in enumerate(along) if positions is not None}


def _by_flat_index(shape: tuple[int, ...], index: torch.Tensor) -> Coordinates:
    positions = _integers(index).ravel()
    return dict(enumerate(np.unravel_index(positions + (positions < 0) * math.prod(shape), shape)))


def _by_slices(shape: tuple[int, ...], dim: int, index: torch.Tensor) -> Coordinates:
    return {range(len(shape))[dim]: _integers(index)}


def _by_elements(shape: tuple[int, ...], dim: int, index: torch.Tensor) -> Coordinates:
    positions = np.atleast_1d(_integers(index))
    return dict(enumerate(np.indices(positions.shape, sparse=True))) | {range(len(shape))[dim]: positions}


def _array(index: torch.Tensor) -> Array:
    with (
        unrecorded(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
    ):
        return index.numpy(force=True)


def _integers(index: torch.Tensor) -> Integers:
    return _array(index).astype(np.int64, casting="safe")


_SELECTORS = {
    **dict.fromkeys(("index", "_index_put_impl_"), Selector(_by_tensors, 1)),
    **dict.fromkeys(("take", "put_"), Selector(_by_flat_index, 1)),
    **dict.fromkeys(
        ("index_select", "index_copy_", "index_add_", "index_fill_", "index_reduce_"), Selector(_by_slices, 2)
    ),
    **dict.fromkeys(("gather", "scatter_", "scatter_add_", "scatter_reduce_"), Selector(_by_elements, 2)),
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
    count = sum(each.numel() for each in indices if each is not None)
    if not regions or count > _MAX_INDICES:
        return None
    copies = [each if each is None else each.clone() for each in indices]
    arguments = *others, copies if isinstance(index, list) else copies[0]
    return Selection(
        regions[0].allocation, regions[0].geometry, count, lambda shape: selector.locate(shape, *arguments)
    )
