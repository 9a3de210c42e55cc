"""The values of every collective, against plain arithmetic."""

import functools
import random

import pytest
import torch
import torch.distributed as dist
from faker import Faker
from torch.distributed import ReduceOp

from tests.fakeaccel.collectives.programs import COLLECTIVES, SIZES, random_calls, run_calls
from tests.fakeaccel.jobs import on_device, on_ranks

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FOLDS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def all_reduced(parts, op):
    def body(rank):
        dist.all_reduce(tensor := parts[rank].to("hpu"), op)
        return tensor.cpu()

    first, *others = on_ranks(body, len(parts))
    assert all(torch.equal(first.view(torch.uint8), other.view(torch.uint8)) for other in others)
    return first


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, torch.bool], ids=str)
def test_reductions_fold_in_rank_order(dtype):
    torch.manual_seed(0)
    parts = (torch.randn(3, 33) * 9 if dtype.is_floating_point else torch.randint(-99, 99, (3, 33))).to(dtype)
    for name, fold in FOLDS.items():
        if not (dtype.is_floating_point and name.startswith("B")):
            assert torch.equal(all_reduced(parts, getattr(ReduceOp, name)), functools.reduce(fold, parts)), (
                name
            )


@pytest.mark.parametrize(
    ("dtype", "values", "op", "expected"),
    [
        (torch.float32, [1, 2, 6], "AVG", 3),
        (torch.float16, [60000, 60000], "AVG", 60000),
        (torch.int32, [-3, -4], "AVG", -3),
        (torch.uint8, [3, 4], "AVG", 3),
        (torch.int64, [2**62 + 1, 2], "SUM", 2**62 + 3),
        (torch.uint16, [65535, 2], "SUM", 1),
        (torch.uint32, [2**32 - 1, 2], "MAX", 2**32 - 1),
        (torch.uint64, [2**63, 2], "MIN", 2),
        (torch.float8_e4m3fn, [1.5, 2], "SUM", 3.5),
        (torch.float8_e5m2, [1.5, 2], "MAX", 2),
        (torch.complex64, [1 + 2j, 3 + 4j], "AVG", 2 + 3j),
    ],
    ids=str,
)
def test_reductions_at_the_edges(dtype, values, op, expected):
    parts = [torch.tensor([value], dtype=dtype) for value in values]
    assert all_reduced(parts, getattr(ReduceOp, op)).item() == expected


def test_a_nan_survives_min_and_max():
    parts = torch.tensor([[1.0, torch.nan], [torch.nan, 1.0]])
    assert all(all_reduced(parts, op).isnan().all() for op in (ReduceOp.MIN, ReduceOp.MAX))


def test_each_rank_has_its_own_factor_in_a_premultiplied_sum():
    def body(rank):
        factor = on_device(3.0) if rank else 0.5
        dist.all_reduce(tensor := on_device(2, 4), dist._make_nccl_premul_sum(factor))
        return tensor.tolist()

    assert on_ranks(body) == [[7.0, 14.0]] * 2


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("nprocs", [1, 2, 3, 5])
def test_random_calls_match_arithmetic(nprocs, async_op):
    calls = random_calls(random.Random(nprocs), nprocs)
    assert {(call.name, call.size) for call in calls} == {
        (name, size) for name in COLLECTIVES for size in SIZES
    }
    results = on_ranks(lambda rank: run_calls(calls, "hpu", async_op), nprocs, seed=async_op * nprocs)
    for rank, outputs in enumerate(results):
        for call, output in zip(calls, outputs, strict=True):
            torch.testing.assert_close(output, call.expected(rank), rtol=0, atol=0, msg=str(call))


def test_list_forms_take_uneven_sizes():
    def body(rank):
        gathered = [torch.empty(size, device="hpu") for size in (0, 1, 2)]
        dist.all_gather(gathered, torch.full((rank,), float(rank), device="hpu"))
        dist.reduce_scatter(own := torch.empty(rank, device="hpu"), gathered)
        return [each.tolist() for each in gathered], own.tolist()

    whole = [[], [1.0], [2.0, 2.0]]
    assert on_ranks(body, 3) == [(whole, []), (whole, [3.0]), (whole, [6.0, 6.0])]


def test_all_gather_fills_strided_outputs():
    def body(rank):
        table = torch.zeros(2, 2, device="hpu")
        dist.all_gather(list(table.unbind(1)), on_device(rank, rank + 10))
        return table.tolist()

    assert on_ranks(body) == [[[0, 1], [10, 11]]] * 2


def test_gathering_in_place_and_into_a_stack():
    def body(rank):
        whole = torch.full((2, 3), rank + 1.0, device="hpu")
        dist.all_gather_into_tensor(whole, whole[rank])
        dist.reduce_scatter_tensor(whole[rank], whole)
        return whole.tolist()

    assert on_ranks(body) == [[[2] * 3, [2] * 3], [[1] * 3, [4] * 3]]


def test_a_rank_may_scatter_into_and_exchange_its_own_part_in_place():
    def body(rank):
        whole = on_device(1, 2)
        dist.reduce_scatter_tensor(whole[rank : rank + 1], whole)
        parts = list(on_device(rank, rank + 10).chunk(2))
        received = [part if at == rank else on_device(0) for at, part in enumerate(parts)]
        dist.all_to_all(received, parts)
        return whole[rank].item(), torch.cat(received).tolist()

    assert on_ranks(body) == [(2, [0, 1]), (4, [10, 11])]


def test_channels_last_is_as_good_as_contiguous():
    images = torch.arange(48.0).reshape(2, 2, 3, 4).contiguous(memory_format=torch.channels_last)

    def body(rank):
        own = images[rank : rank + 1].to("hpu")
        dist.all_gather_into_tensor(gathered := torch.empty_like(images, device="hpu"), own)
        dist.all_reduce(own)
        return gathered.cpu(), own.cpu()

    torch.testing.assert_close(on_ranks(body), [(images, images.sum(0, keepdim=True))] * 2)


def test_a_collective_leaves_autograd_and_neighbours_alone():
    def body(rank):
        weight = torch.ones(4, device="hpu", requires_grad=True)
        loss = (weight * weight).sum()
        dist.all_reduce(weight.detach()[1:3])
        loss.backward()
        with torch.inference_mode():
            dist.all_reduce(inferred := on_device(1))
        return weight.tolist(), inferred.item()

    assert on_ranks(body) == [([1, 2, 2, 1], 2)] * 2


def test_coalesced_forms():
    def body(rank):
        pair = [on_device(rank), on_device(rank, 1)]
        gathered = [[torch.empty_like(each) for each in pair] for _ in range(2)]
        dist.all_gather_coalesced(gathered, pair, async_op=True).wait()
        dist.all_reduce_coalesced(pair, ReduceOp.MAX)
        return [[each.tolist() for each in part] for part in (pair, *gathered)]

    assert on_ranks(body) == [[[[1], [1, 1]], [[0], [0, 1]], [[1], [1, 1]]]] * 2


@pytest.mark.parametrize("async_ops", [False, True])
@pytest.mark.parametrize("device", [None, torch.device("hpu")], ids=str)
def test_the_coalescing_manager(device, async_ops):
    def body(rank):
        parts = [on_device(rank, 1), on_device(2, rank)]
        wholes, shares = torch.empty(2, 4, device="hpu"), torch.empty(2, 2, device="hpu")
        for call in (
            lambda place: dist.all_reduce(parts[place]),
            lambda place: dist.all_gather_into_tensor(wholes[place], parts[place]),
            lambda place: dist.reduce_scatter_tensor(shares[place], wholes[place]),
            lambda place: dist.broadcast(shares[place], place),
        ):
            with dist._coalescing_manager(device=device, async_ops=async_ops) as manager:
                call(0), call(1)
            manager.wait()
        return shares.tolist()

    assert on_ranks(body) == [[[2, 4], [8, 2]]] * 2


@pytest.mark.parametrize("backend", ["hccl", "gloo", "cpu:gloo,hpu:hccl"])
def test_object_collectives(backend):
    Faker.seed(0)
    people = [Faker(["ja_JP", "de_DE"]).simple_profile() for _ in range(3)]

    def body(rank):
        gathered, at_root, scattered = [None] * 3, [None] * 3 if rank == 1 else None, [None]
        dist.all_gather_object(gathered, people[rank])
        dist.gather_object(people[rank], at_root, dst=1)
        dist.scatter_object_list(scattered, people if rank == 2 else None, src=2)
        dist.broadcast_object_list(told := [people[rank], rank], src=2)
        if rank < 2:
            (dist.recv_object_list if rank else dist.send_object_list)(letter := [people[rank]], 1 - rank)
            assert letter == [people[0]]
        assert (gathered, scattered, told) == (people, [people[rank]], [people[2], 2])
        return at_root

    assert on_ranks(body, 3, backend) == [None, people, None]


def test_a_barrier_holds_every_rank_back():
    events = []

    def body(rank):
        events.append("before")
        dist.barrier(async_op=True).wait() if rank % 2 else dist.barrier()
        events.append("after")

    on_ranks(body, 4, seed=2)
    assert events == ["before"] * 4 + ["after"] * 4


def test_the_groups_own_methods_take_every_overload():
    def body(rank):
        group, tensor, whole = dist.group.WORLD, on_device(rank + 1), on_device(0, 0)
        group.allreduce(tensor, ReduceOp.PRODUCT).wait()
        group.broadcast(tensor.add_(rank), root=1).wait()
        group._allgather_base(whole, tensor).get_future().wait()
        group.barrier().wait()
        return whole.tolist()

    assert on_ranks(body) == [[3, 3]] * 2


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="this torch has no gather_single")
def test_gather_single():
    def body(rank):
        dist.gather_single(on_device(rank), whole := on_device(9, 9) if rank else None, dst=1)
        return rank and whole.tolist()

    assert on_ranks(body) == [0, [0, 1]]


def test_a_coalesced_all_reduce_takes_any_dense_tensors_of_one_dtype():
    def body(rank):
        tensor = (torch.arange(6.0, device="hpu") * (rank + 1)).view(2, 3).t()
        with pytest.raises(ValueError, match="contiguous"):
            dist.all_reduce_coalesced([tensor[::2]])
        with pytest.raises(TypeError, match="identical type"):
            dist.group.WORLD.allreduce_coalesced([tensor, tensor.long()])
        dist.all_reduce_coalesced([tensor])
        return tensor.tolist()

    assert on_ranks(body) == [[[0, 9], [3, 12], [6, 15]]] * 2


def test_backward_through_a_plain_all_reduce_warns_as_on_gloo():
    def body(rank):
        value = torch.ones(1, device="hpu", requires_grad=True) * 2
        dist.all_reduce(value)
        with pytest.warns(UserWarning, match="allreduce_: an autograd kernel was not registered"):
            value.sum().backward()

    on_ranks(body, 1)
