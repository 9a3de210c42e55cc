"""The collectives that return their result, and that compilers can trace."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from harness._testing.suite import cases, on_ranks
from harness.suites._ranks import REDUCTIONS, _OnRanks, contribution, reduced

_Collective = Callable[[torch.Tensor], torch.Tensor]

_MODES = ("eager", "aot_eager")


def _functional() -> ModuleType:
    from torch.distributed import _functional_collectives

    return _functional_collectives


def _in_mode(mode: str, fn: _Collective) -> _Collective:
    if mode == "eager":
        return fn
    # Ranks may be threads, so only this function's old graphs are dropped: they name a group now gone.
    torch._dynamo.reset_code(fn.__code__)  # type: ignore[attr-defined]
    return torch.compile(fn, backend=mode, fullgraph=True)


def _quick(mode: str, reduction: str = "sum", **others: object) -> bool:
    return mode == "eager" or reduction == "sum"


class FunctionalCollectives(_OnRanks):
    """`torch.ops._c10d_functional` and its wrappers, eager and compiled. They leave their input alone."""

    def _all_reduce(self, interface: str, reduction: str, group: Any) -> _Collective:
        ops, functional, name = torch.ops._c10d_functional, _functional(), group.group_name
        if interface == "op":
            return lambda x: ops.wait_tensor(ops.all_reduce(x, reduction, name)) * 2
        return lambda x: functional.all_reduce(x, reduction, group) * 2

    @on_ranks(2, 4, quick=[2])
    @cases(interface=["op", "wrapper"], reduction=REDUCTIONS, mode=_MODES, quick=_quick)
    def test_all_reduce(self, interface: str, reduction: str, mode: str) -> None:
        """The op and its wrapper return each reduction, and leave the input unchanged."""
        self._reduce_op(reduction)
        mine, values = self._own_input((3, 11)), self._all_inputs((3, 11))
        result = _in_mode(mode, self._all_reduce(interface, reduction, dist.group.WORLD))(mine)
        self.assert_close((result, mine), (reduced(reduction, values) * 2, values[self.rank]))

    @on_ranks(3)
    @cases(
        interface=["op", "wrapper"],
        mode=_MODES,
        quick=lambda interface, mode: mode == "eager" or interface == "op",
    )
    def test_all_reduce_on_a_subgroup(self, interface: str, mode: str) -> None:
        """Only the members of a subgroup contribute to its sum."""
        group, values = dist.new_group([0, 2]), self._all_inputs(33)
        if self.rank != 1:
            result = _in_mode(mode, self._all_reduce(interface, "sum", group))(mine := self._own_input(33))
            self.assert_equal((result, mine), ((values[0] + values[2]) * 2, values[self.rank]))

    @on_ranks(2)
    def test_all_reduce_of_a_view(self) -> None:
        """A transposed view at an offset is reduced by its values, not its memory."""
        result = self._all_reduce("op", "sum", dist.group.WORLD)(self._own_input((5, 7))[1:].t())
        self.assert_equal(result, reduced("sum", self._all_inputs((5, 7)))[1:].t() * 2)

    @on_ranks(2, 3, quick=[2])
    @cases(
        collective=["all_gather", "reduce_scatter", "all_to_all", "broadcast", "coalesced"],
        mode=_MODES,
        quick=lambda collective, mode: mode == "eager",
    )
    def test_wrapper(self, collective: str, mode: str) -> None:
        """Each of the other functional collectives returns the expected values."""
        functional, group, rank = _functional(), dist.group.WORLD, self.rank
        mine, values = self._own_input((self.world_size, 33)), self._all_inputs((self.world_size, 33))
        total = reduced("sum", values)
        call, expected = {
            "all_gather": (lambda x: functional.all_gather_tensor(x, 1, group) + 0, torch.cat(values, 1)),
            "reduce_scatter": (
                lambda x: functional.reduce_scatter_tensor(x, "sum", 0, group) + 0,
                total[rank][None],
            ),
            "all_to_all": (
                lambda x: functional.all_to_all_single(x, None, None, group) + 0,
                torch.stack([each[rank] for each in values]),
            ),
            "broadcast": (lambda x: functional.broadcast(x, 1, group) + 0, values[1]),
            "coalesced": (
                lambda x: torch.cat(functional.all_reduce_coalesced([x, x * 2], "sum", group)),
                torch.cat([total, total * 2]),
            ),
        }[collective]
        self.assert_equal((_in_mode(mode, call)(mine), mine), (expected, values[rank]))

    @on_ranks(2)
    def test_gradient_of_all_gather(self) -> None:
        """The gradient of `all_gather_tensor_autograd` is summed over the ranks and scattered."""
        self.require("autograd")
        mine = self._own_input(33).requires_grad_()
        gathered = _functional().all_gather_tensor_autograd(mine, 0, dist.group.WORLD)
        (gathered * self._own_input(66)).sum().backward()
        expected = (contribution(0, 66) + contribution(1, 66)).split(33)[self.rank]
        self.assert_equal(mine.grad + 0, expected)  # type: ignore[operator]
