"""The ops that fetch an argument from another device themselves, as they do on CUDA."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

Arguments = tuple[Any, ...]


def _index_put(tensor: Tensor, indices: list[Tensor | None], values: Tensor, *options: bool) -> Arguments:
    """A write takes its indices from any device, though a read does not."""
    fetched = [each if each is None or each.is_cpu else each.to(tensor.device) for each in indices]
    if values.dim() == 0 and not values.is_cpu:
        values = values.to(tensor.device)
    return tensor, fetched, values, *options


def _fill(tensor: Tensor, *others: Any) -> Arguments:
    *where, value = others
    if isinstance(value, Tensor) and value.dim() == 0:
        value = value.cpu()
    return tensor, *where, value


def _masked_fill(tensor: Tensor, *others: Any) -> Arguments:
    return (tensor, *others) if tensor.is_cpu else _fill(tensor, *others)


_FETCHERS: dict[str, Callable[..., Arguments]] = {
    "_index_put_impl_": _index_put,
    "fill_": _fill,
    "index_fill_": _fill,
    "masked_fill_": _masked_fill,
}


def fetch(op: OpOverload, args: Arguments) -> Arguments | None:
    """The arguments of a call that mixes devices, once `op` has fetched some. None if it fetches none."""
    if op._opname not in _FETCHERS:
        return None
    fetched = _FETCHERS[op._opname](*args)
    pairs = zip(pytree.tree_leaves(args), pytree.tree_leaves(fetched), strict=True)
    return None if all(old is new for old, new in pairs) else fetched
