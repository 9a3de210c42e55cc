"""The operations of `torch.distributed`."""

from __future__ import annotations

from typing import Any

import faker
import torch
import torch.distributed as dist

from harness._testing.suite import cases, on_ranks
from harness.suites._dtypes import FLOATS
from harness.suites._ranks import REDUCTIONS, _OnRanks, contribution, reduced

_SIZES = (1, 31, 32, 33, 1025)
_DTYPES = (*FLOATS, torch.int64, torch.int32, torch.int8, torch.uint8)  # those that NCCL reduces
_SIZED = on_ranks(2, 3)


class Collectives(_OnRanks):
    """Every collective against arithmetic, for each reduction and root, at odd sizes and on three ranks."""

    @_SIZED
    @cases(reduction=REDUCTIONS)
    def test_all_reduce(self, reduction: str) -> None:
        """Each reduction is right for empty, 0-dim, odd and large tensors."""
        op = self._reduce_op(reduction)
        for shape in (*_SIZES, 0, 70_001, (), (3, 5)):
            dist.all_reduce(tensor := self._own_input(shape), op)
            self.assert_close(tensor, reduced(reduction, self._all_inputs(shape)))

    @on_ranks(2)
    @cases(dtype=_DTYPES)
    def test_all_reduce_dtype(self, dtype: torch.dtype) -> None:
        """Sums, minima and maxima are exact in each dtype, for values that a narrower one cannot hold."""
        values = self._all_inputs(33, dtype)
        if dtype.itemsize >= 4:  # more than the next dtype down can hold
            values = [
                each + (2**20 if dtype.itemsize == 4 else 2**50) * (1 + (not dtype.is_floating_point) * 31)
                for each in values
            ]
        for reduction in ("sum", "min", "max"):
            dist.all_reduce(
                tensor := values[self.rank].to(self.device, copy=True), self._reduce_op(reduction)
            )
            self.assert_equal(tensor, reduced(reduction, values))

    @on_ranks(2)
    @cases(dtype=[*_DTYPES, torch.bool, torch.complex64])
    def test_moves_dtype(self, dtype: torch.dtype) -> None:
        """`all_gather` and `broadcast` carry each dtype unchanged."""
        gathered = [self._output_buffer(33, dtype=dtype) for _ in range(self.world_size)]
        dist.all_gather(gathered, tensor := self._own_input(33, dtype))
        dist.broadcast(tensor, 1)
        self.assert_equal((gathered, tensor), (self._all_inputs(33, dtype), contribution(1, 33, dtype)))

    @on_ranks(2)
    @cases(collective=["all_reduce", "broadcast", "all_gather_into_tensor"])
    def test_slice_of_a_buffer(self, collective: str) -> None:
        """A collective on a slice, such as a bucket or a shard, leaves the rest of its buffer unchanged."""
        buffer, values = self._own_input(100), self._all_inputs(100)
        expected, parts = values[self.rank].clone(), [each[3:36] for each in values]
        if collective == "all_reduce":
            dist.all_reduce(buffer[3:36])
            expected[3:36] = reduced("sum", parts)
        elif collective == "broadcast":
            dist.broadcast(buffer[3:36], 1)
            expected[3:36] = parts[1]
        else:
            dist.all_gather_into_tensor(buffer[41:75], buffer[3:20])
            expected[41:75] = torch.cat([part[:17] for part in parts])
        self.assert_equal(buffer, expected)

    @_SIZED
    @cases(reduction=REDUCTIONS)
    def test_reduce(self, reduction: str) -> None:
        """Each root receives the reduction."""
        op = self._reduce_op(reduction)
        for root in range(self.world_size):
            dist.reduce(tensor := self._own_input(33), root, op)
            if self.rank == root:
                self.assert_close(tensor, reduced(reduction, self._all_inputs(33)))

    @_SIZED
    def test_broadcast(self) -> None:
        """Every rank receives the values of each root."""
        for root in range(self.world_size):
            for size in _SIZES:
                dist.broadcast(tensor := self._own_input(size), root)
                self.assert_equal(tensor, contribution(root, size))

    @_SIZED
    def test_all_gather(self) -> None:
        """Both the list and the tensor form gather in rank order, and leave the input unchanged."""
        for size in _SIZES:
            mine, parts = self._own_input(size), [self._output_buffer(size) for _ in range(self.world_size)]
            dist.all_gather(parts, mine)
            dist.all_gather_into_tensor(whole := self._output_buffer(self.world_size * size), mine)
            expected = self._all_inputs(size)
            self.assert_equal((parts, whole, mine), (expected, torch.cat(expected), expected[self.rank]))

    @_SIZED
    def test_gather(self) -> None:
        """Each root receives the inputs in rank order."""
        for root in range(self.world_size):
            parts = [self._output_buffer(33) for _ in range(self.world_size)] if self.rank == root else None
            dist.gather(self._own_input(33), parts, root)
            self.assert_equal(parts, self._all_inputs(33) if self.rank == root else None)

    @_SIZED
    def test_scatter(self) -> None:
        """Every rank receives its own part from each root."""
        for root in range(self.world_size):
            parts = list(self._own_input((self.world_size, 33))) if self.rank == root else None
            dist.scatter(tensor := self._output_buffer(33), parts, root)
            self.assert_equal(tensor, contribution(root, (self.world_size, 33))[self.rank])

    @_SIZED
    @cases(reduction=REDUCTIONS)
    def test_reduce_scatter(self, reduction: str) -> None:
        """Both the list and the tensor form give a rank its part of the reduction."""
        op = self._reduce_op(reduction)
        for size in _SIZES:
            mine, values = self._own_input(self.world_size * size), self._all_inputs(self.world_size * size)
            dist.reduce_scatter_tensor(from_tensor := self._output_buffer(size), mine, op)
            dist.reduce_scatter(from_list := self._output_buffer(size), list(mine.clone().split(size)), op)
            expected = reduced(reduction, values).split(size)[self.rank]
            self.assert_close((from_tensor, from_list, mine), (expected, expected, values[self.rank]))

    @_SIZED
    def test_all_to_all(self) -> None:
        """Every rank receives its own tensor from each rank's list."""
        shape = (self.world_size, 33)
        dist.all_to_all(
            parts := [self._output_buffer(33) for _ in range(self.world_size)], list(self._own_input(shape))
        )
        self.assert_equal(parts, [each[self.rank] for each in self._all_inputs(shape)])

    @_SIZED
    def test_all_to_all_single(self) -> None:
        """Every rank receives its own row from each rank's tensor."""
        for size in _SIZES:
            shape = (self.world_size, size)
            dist.all_to_all_single(result := self._output_buffer(*shape), self._own_input(shape))
            self.assert_equal(result, torch.stack([each[self.rank] for each in self._all_inputs(shape)]))

    @_SIZED
    def test_all_to_all_uneven(self) -> None:
        """`all_to_all_single` follows split sizes that differ, some of which are zero."""
        ranks = range(self.world_size)
        splits = [[(2 * sender + receiver) % 4 for receiver in ranks] for sender in ranks]
        sent = [contribution(sender, (sum(splits[sender]), 3)) for sender in ranks]
        expected = [sent[sender].split(splits[sender])[self.rank] for sender in ranks]
        lengths = [len(part) for part in expected]
        result = self._output_buffer(sum(lengths), 3)
        dist.all_to_all_single(result, sent[self.rank].to(self.device), lengths, splits[self.rank])
        self.assert_equal(result, torch.cat(expected))

    @on_ranks(2)
    def test_coalesced(self) -> None:
        """`all_reduce_coalesced` sums each tensor of a list."""
        dist.all_reduce_coalesced(tensors := [self._own_input(size) for size in _SIZES])
        self.assert_equal(tensors, [reduced("sum", self._all_inputs(size)) for size in _SIZES])

    @on_ranks(2)
    def test_async(self) -> None:
        """Several collectives may be pending at once, and be waited for in reverse order."""
        tensors = [self._own_input(size) * 2 for size in _SIZES]
        works: list[Any] = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        for work in reversed(works):
            work.wait()
        self.assert_equal(
            [each + 1 for each in tensors], [reduced("sum", self._all_inputs(n)) * 2 + 1 for n in _SIZES]
        )

    @on_ranks(2)
    def test_future(self) -> None:
        """A callback on a collective's future sees the result."""
        work: Any = dist.all_reduce(self._own_input(33), async_op=True)
        doubled = work.get_future().then(lambda done: done.value()[0] * 2)
        self.assert_equal(doubled.wait(), reduced("sum", self._all_inputs(33)) * 2)

    @on_ranks(2)
    def test_on_a_side_stream(self) -> None:
        """A collective is ordered with the work of the stream that it was called on."""
        self.require("streams")
        with torch.Stream(self.device):
            dist.all_reduce(tensor := self._own_input(70_001) * 2)
            self.assert_equal(tensor + 1, reduced("sum", self._all_inputs(70_001)) * 2 + 1)

    @_SIZED
    def test_barrier(self) -> None:
        """No rank leaves a barrier before all have entered it."""
        store = dist.distributed_c10d._get_default_store()
        for turn in range(1, 4):
            store.add(f"arrived {turn}", 1)
            dist.barrier()
            self.harness.synchronize()
            self.assert_equal(store.add(f"arrived {turn}", 0), self.world_size)

    @_SIZED
    def test_send_and_recv_keep_their_order(self) -> None:
        """Messages between two ranks arrive in the order in which they were sent."""
        self.require("point_to_point")
        last = self.world_size - 1
        for turn in range(3):
            if self.rank == last:
                dist.send(self._own_input(33) + turn, 0)
            elif self.rank == 0:
                dist.recv(tensor := self._output_buffer(33), last)
                self.assert_equal(tensor, contribution(last, 33) + turn)

    @_SIZED
    def test_ring(self) -> None:
        """Every rank sends to the next and receives from the previous, in one `batch_isend_irecv`."""
        self.require("point_to_point")
        before, after = (self.rank - 1) % self.world_size, (self.rank + 1) % self.world_size
        mine, received = self._own_input(33), self._output_buffer(33)
        for work in dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, mine, after), dist.P2POp(dist.irecv, received, before)]
        ):
            work.wait()
        self.assert_equal(received, contribution(before, 33))

    @on_ranks(3)
    def test_subgroup(self) -> None:
        """A subgroup numbers its own ranks, while a root is named by its global rank."""
        group = dist.new_group([1, 2])
        total, copied, values = self._own_input(33), self._own_input(33), self._all_inputs(33)
        if self.rank:
            dist.all_reduce(total, group=group)
            dist.broadcast(copied, 1, group=group)
            dist.all_gather(
                parts := [self._output_buffer(33), self._output_buffer(33)], self._own_input(33), group=group
            )
            self.assert_equal((dist.get_rank(group), dist.get_world_size(group)), (self.rank - 1, 2))
            self.assert_equal((total, copied, parts), (values[1] + values[2], values[1], values[1:]))

    @_SIZED
    def test_objects(self) -> None:
        """Python objects of different sizes are gathered, broadcast and scattered."""

        def object_of(rank: int) -> object:
            fake = faker.Faker("ja_JP" if rank % 2 else "en_US")
            fake.seed_instance(rank)
            return {"name": fake.name(), "words": fake.words(1 + 20 * rank)}

        objects, ranks = [object_of(rank) for rank in range(self.world_size)], self.world_size
        everywhere, at_root, copied, dealt = [None] * ranks, [None] * ranks, [objects[self.rank]], [None]
        dist.all_gather_object(everywhere, objects[self.rank])
        dist.gather_object(objects[self.rank], at_root if self.rank == 1 else None, dst=1)
        dist.broadcast_object_list(copied, src=1)
        dist.scatter_object_list(dealt, objects if self.rank == 1 else None, src=1)
        self.assert_equal((everywhere, copied, dealt), (objects, [objects[1]], [objects[self.rank]]))
        self.assert_equal(at_root, objects if self.rank == 1 else [None] * ranks)
