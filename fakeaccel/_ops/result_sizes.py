"""Refusing a result that cannot fit before the CPU kernel fills the host's memory with it."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from fakeaccel._machine.allocator import Allocator
from fakeaccel._machine.memory import Region
from fakeaccel._machine.tensors import Geometry, geometry_of
from fakeaccel._ops import host_calls

# A smaller result does the host no harm, and is refused once it has been computed.
HARMLESS_BYTES = 2**24


class _Stand(NamedTuple):
    """A tensor among the arguments, as a key of the cache."""

    geometry: Geometry


def check_room(
    op: OpOverload, hosts: list[Any], kwargs: dict[str, Any], regions: Sequence[Region], allocator: Allocator
) -> None:
    """Raise `OutOfMemoryError` if the result of this call is known to be too large for the device."""
    if not _could_exceed(regions, hosts, allocator.room()):
        return
    if any(isinstance(each, torch.Tensor) and each.numel() for each in kwargs.values()):
        return  # an `out=` that has its memory already
    if torch.Tag.pointwise in op.tags:
        nbytes = _pointwise(hosts)
    elif formula := _FORMULAS.get(op._opname):
        nbytes = formula(*hosts)
    else:
        try:
            nbytes = _from_meta_kernel(op, _frozen(hosts), _frozen(list(kwargs.items())))
        except TypeError:  # an argument cannot be a key
            return
    allocator.check_room(nbytes)


def _could_exceed(regions: Sequence[Region], numbers: Sequence[Any], room: int) -> bool:
    """A quick and generous guess, which spares ordinary calls the exact answer.

    Few results outgrow the product of the two largest operands and the sizes that are asked for.
    """
    bound = math.prod(sorted([region.numel or 1 for region in regions])[-2:]) * 8
    for each in numbers:
        for number in each if isinstance(each, list) else (each,):
            if type(number) in (int, float) and abs(number) > 1:
                bound *= abs(number)
    return bound > room and bound > HARMLESS_BYTES


def _pointwise(hosts: list[Any]) -> int:
    """The least that it can take: a comparison gives one byte for each element."""
    try:
        return math.prod(
            np.broadcast_shapes(*(each.shape for each in hosts if isinstance(each, torch.Tensor)))
        )
    except ValueError:  # the kernel has the words for that
        return 0


def _product(first: torch.Tensor, second: torch.Tensor, *rest: Any) -> int:
    fits = first.shape[-1:] == second.shape[-2:-1] and first.dim() == second.dim()
    return math.prod(first.shape[:-1]) * second.shape[-1] * first.itemsize if fits else 0


# The commonest ops with large operands. Their meta kernels would import much of torch.
_FORMULAS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("mm", "bmm"), _product),
    **dict.fromkeys(("addmm", "baddbmm"), lambda bias, *operands: _product(*operands)),
    "clone": lambda tensor, *rest: tensor.nbytes,
}


def _frozen(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, torch.Generator):
        return None
    return _Stand(geometry_of(value)) if isinstance(value, torch.Tensor) else value


def _on_meta(value: Any) -> Any:
    if isinstance(value, _Stand):
        dtype, shape, strides, _ = value.geometry
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    if isinstance(value, torch.device):
        return torch.device("meta")
    return list(map(_on_meta, value)) if isinstance(value, tuple) else value


@functools.lru_cache(maxsize=4096)
def _from_meta_kernel(op: OpOverload, args: tuple[Any, ...], kwargs: tuple[Any, ...]) -> int:
    """The bytes of the first result, or 0 if they depend on values. Others may differ by device."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        host_calls.unobserved(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # the kernel gives them itself
        try:
            return int(pytree.tree_leaves(op(*_on_meta(args), **dict(_on_meta(kwargs))))[0].nbytes)
        except RecursionError:
            raise
        except Exception:  # the kernel says itself what is wrong with the call
            return 0
