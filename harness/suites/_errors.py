"""Wrong calls, which must raise and not return something."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from harness._testing.execute import run_isolated
from harness._testing.suite import Suite, cases, refused

Call = Callable[..., Any]

# Each takes a [3, 3] matrix and a vector of three indices, of which one is out of range.
_INDEXING: dict[str, Call] = {
    "embedding": lambda x, index: F.embedding(index, x),
    "index_select": lambda x, index: x.index_select(0, index),
    "index_select_inner": lambda x, index: x.index_select(1, index),
    "index": lambda x, index: x[index],
    "index_put": lambda x, index: x.index_put_((index,), x[0].clone()),
    "index_add": lambda x, index: x.index_add_(0, index, x.clone()),
    "index_copy": lambda x, index: x.index_copy_(0, index, x.clone()),
    "index_fill": lambda x, index: x.index_fill_(0, index, 2),
    "gather": lambda x, index: x.gather(1, index[:, None]),
    "scatter": lambda x, index: x.scatter_(1, index[:, None], x.clone()),
    "scatter_value": lambda x, index: x.scatter_(1, index[:, None], 2.0),
    "scatter_add": lambda x, index: x.scatter_add_(1, index[:, None], x.clone()),
    "scatter_reduce": lambda x, index: x.scatter_reduce_(1, index[:, None], x.clone(), "amax"),
    "embedding_bag": lambda x, index: F.embedding_bag(index[None], x),
    "put": lambda x, index: x[0].put_(index, x[1]),
    "take": lambda x, index: x[0].take(index),
    "nll_loss": lambda x, index: F.nll_loss(x, index),
    "cross_entropy": lambda x, index: F.cross_entropy(x, index),
}
_NEVER_WRAP = ("embedding", "index_select", "gather", "scatter", "scatter_add", "nll_loss")

# Each takes a function that makes a tensor of ones.
_MALFORMED: dict[str, Call] = {
    "add_shapes": lambda t: t(2, 3) + t(4, 3),
    "mul_shapes": lambda t: t(2, 3) * t(3, 2),
    "in_place_broadcast": lambda t: t(1, 3).add_(t(2, 3)),
    "in_place_promotion": lambda t: t(3).long().add_(t(3)),
    "out_dtype": lambda t: torch.add(t(3), t(3), out=t(3).long()),
    "copy_shapes": lambda t: t(2, 3).copy_(t(3, 2)),
    "mm_shapes": lambda t: t(2, 3) @ t(2, 3),
    "mm_dtypes": lambda t: t(2, 2) @ t(2, 2).long(),
    "bmm_batches": lambda t: torch.bmm(t(2, 2, 2), t(3, 2, 2)),
    "linear_shapes": lambda t: F.linear(t(2, 3), t(4, 2), t(4)),
    "conv_channels": lambda t: F.conv2d(t(1, 3, 4, 4), t(2, 2, 3, 3)),
    "cat_shapes": lambda t: torch.cat([t(2, 3), t(2, 4)]),
    "dim": lambda t: t(2, 3).sum(2),
    "max_of_nothing": lambda t: t(0).max(),
    "topk_too_many": lambda t: t(3).topk(4),
    "view_size": lambda t: t(6).view(4),
    "negative_size": lambda t: t(1).new_empty(-1),
    "item_of_many": lambda t: t(2).item(),
}

# Each takes a square matrix on the device and another on CPU.
_MIXED: dict[str, Call] = {
    "add": lambda x, host: x + host,
    "add_host_first": lambda x, host: host + x,
    "add_one_element": lambda x, host: x + host[0, :1],
    "fmod_one_element": lambda x, host: x.fmod(host[0, :1]),  # an op that is mostly left to a fallback
    "mul_in_place": lambda x, host: x.mul_(host),
    "mm": lambda x, host: x @ host,
    "linear": lambda x, host: F.linear(host, x),
    "cat": lambda x, host: torch.cat([x, host]),
    "where": lambda x, host: torch.where(x > 0, x, host),
    "conv": lambda x, host: F.conv2d(x[None, None], host[None, None]),
    "out": lambda x, host: torch.neg(x, out=host),
}

# Each takes a vector.
_OVERLAPPING: dict[str, Call] = {
    "copy": lambda x: x[1:].copy_(x[:-1]),
    "add_in_place": lambda x: x[1:].add_(x[:-1]),
    "out": lambda x: torch.neg(x[:-1], out=x[1:]),
    "copy_to_expanded": lambda x: x[:1].expand(8).copy_(x.clone()),
    "add_to_expanded": lambda x: x[:1].expand(8).add_(x.clone()),
}


class _DeviceLost(Exception):
    """The error was raised, and it left the device unusable, as a device-side assertion does."""


class Errors(Suite):
    """Indices out of range, shapes that do not fit, mixed devices and overlapping writes."""

    @cases(call=_INDEXING)
    def test_index_too_large(self, call: str) -> None:
        """An index equal to the dimension's size raises."""
        self._try_isolated(call, 3)

    @cases(call=_NEVER_WRAP)
    def test_index_negative(self, call: str) -> None:
        """An index of -1 raises in the ops that do not count from the end."""
        self._try_isolated(call, -1)

    @cases(call=["index", "index_put"])
    def test_index_too_negative(self, call: str) -> None:
        """An index below minus the dimension's size raises."""
        self._try_isolated(call, -4)

    def _try_isolated(self, call: str, index: int) -> None:
        self.require("bounds_checks")
        if self.device.type == "cpu":
            return self._index_out_of_range(call, index)
        try:
            return run_isolated(self, "_index_out_of_range", call=call, index=index)
        except _DeviceLost:
            return None  # after an exception, `spawn` replaces a rank that has lost its device

    def _index_out_of_range(self, call: str, index: int) -> None:
        # A kernel that does not check stays within the storage, so that it fails rather than crashes.
        matrix = torch.ones(12, 3).to(self.device)[4:7]
        indices = torch.tensor([0, 1, index]).to(self.device)
        with refused(f"the index {index} in a dimension of size 3"):
            _INDEXING[call](matrix, indices).cpu()
            self.harness.synchronize()
        try:
            torch.ones(1, device=self.device).cpu()
            self.harness.synchronize()
        except Exception:
            raise _DeviceLost from None

    @cases(call=_MALFORMED)
    def test_malformed(self, call: str) -> None:
        """A call with shapes, dtypes or dimensions that do not fit raises."""
        with refused(f"a malformed call ({call})"):
            _MALFORMED[call](lambda *shape: torch.ones(shape).to(self.device))
            self.harness.synchronize()

    @cases(call=_MIXED)
    def test_mixed_with_cpu(self, call: str) -> None:
        """An op raises if it is given a CPU tensor with dimensions among device tensors."""
        self.require("device_checks")
        matrix = torch.ones(2, 2, device=self.device)
        with refused("a CPU tensor among device tensors"):
            _MIXED[call](matrix, torch.ones(2, 2))

    def test_numpy(self) -> None:
        """`numpy()` of a device tensor raises."""
        self.require("device_checks")
        tensor = torch.ones(2, device=self.device)
        with refused("numpy() of a device tensor"):
            tensor.numpy()

    @cases(call=_OVERLAPPING)
    def test_overlapping_write(self, call: str) -> None:
        """A write to an expanded tensor, or to one that partly overlaps an input, raises."""
        self.require("strided_views")
        self.require("overlap_checks")
        vector = torch.arange(8.0).to(self.device)
        with refused("a write to memory that the op reads or writes elsewhere"):
            _OVERLAPPING[call](vector)
