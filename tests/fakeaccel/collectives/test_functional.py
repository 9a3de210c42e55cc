import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as differentiable

import fakeaccel
from tests.fakeaccel.jobs import on_device, on_ranks

ops = torch.ops._c10d_functional


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [("sum", 9), ("avg", 4), ("product", 18), ("min", 3), ("max", 6), ("band", 2), ("bor", 7), ("bxor", 5)],
)
def test_all_reduce_on_a_subgroup_leaves_its_input_alone(reduction, expected):
    def body(rank):
        group = dist.new_group([1, 2])
        if rank:
            tensor = on_device(3 * rank, dtype=torch.int64)
            return ops.wait_tensor(ops.all_reduce(tensor, reduction, group.group_name)).item(), tensor.item()
        return None

    assert on_ranks(body, 3) == [None, (expected, 3), (expected, 6)]


def test_every_wrapper():
    def body(rank):
        group, tensor = dist.group.WORLD, on_device(rank, rank + 10)
        out = ops.all_gather_into_tensor_out(tensor, 2, group.group_name, out=on_device(0, 0, 0, 0))
        results = [
            ops.wait_tensor(out),
            funcol.all_gather_tensor(tensor, 0, group),
            funcol.all_reduce(tensor, "sum", group),
            funcol.broadcast(tensor, 1, group),
            funcol.reduce_scatter_tensor(tensor, "sum", 0, group),
            funcol.all_to_all_single(tensor, None, None, group),
            funcol.permute_tensor(tensor, [1, 0], group),
            funcol.all_reduce_coalesced([tensor, tensor * 2], "max", group)[1],
            funcol.all_gather_into_tensor_coalesced([tensor[:1], tensor[1:]], group)[1],
            funcol.reduce_scatter_tensor_coalesced([tensor, tensor * 2], "sum", [0, 0], group)[1],
        ]
        return [each.tolist() for each in results]

    shared = [[0, 10, 1, 11], [0, 10, 1, 11], [1, 21], [1, 11]]
    assert on_ranks(body) == [
        [*shared, [1], [0, 1], [1, 11], [2, 22], [10, 11], [2]],
        [*shared, [21], [10, 11], [0, 10], [2, 22], [10, 11], [42]],
    ]


def test_functional_transfers():
    def body(rank):
        name, tensor = dist.group.WORLD.group_name, on_device(rank + 1)
        ops.wait_tensor(ops.irecv(tensor, 0, 0, name) if rank else ops.isend(tensor, 1, 0, name))
        pair = [tensor + rank, on_device(0)]
        for each in ops.batch_p2p_ops(["isend", "irecv"], [1 - rank] * 2, [0, 0], pair, name):
            ops.wait_tensor(each)
        return pair[1].item()

    assert on_ranks(body) == [2, 1]


# Rank r's loss weighs its output by r + 1, and its input has two elements.
GRADIENTS = {
    "all_reduce": (lambda x, group: funcol.all_reduce(x, "sum", group), [3, 3]),
    "all_gather": (lambda x, group: funcol.all_gather_tensor(x, 0, group), [3, 3]),
    "reduce_scatter": (lambda x, group: funcol.reduce_scatter_tensor(x, "sum", 0, group), [1, 2]),
    "all_to_all": (lambda x, group: funcol.all_to_all_single(x, None, None, group), [1, 2]),
    "all_gather_autograd": (lambda x, group: funcol.all_gather_tensor_autograd(x, 0, group), [3, 3]),
    "all_to_all_autograd": (lambda x, group: funcol.all_to_all_single_autograd(x, None, None, group), [1, 2]),
    "nn_all_reduce": (lambda x, group: differentiable.all_reduce(x), [3, 3]),
    "nn_all_gather": (lambda x, group: torch.cat(differentiable.all_gather(x)), [3, 3]),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_flow_between_ranks(name):
    collective, expected = GRADIENTS[name]

    def body(rank):
        tensor = on_device(1, 2).requires_grad_()
        (collective(tensor, dist.group.WORLD) * (rank + 1)).sum().backward()
        return tensor.grad.tolist()

    assert on_ranks(body) == [expected] * 2


def test_compiled_code_has_each_ranks_own_number_and_group():
    @torch.compile(backend="aot_eager")
    def step(tensor, group):
        total = funcol.all_reduce(tensor * dist.get_rank(), "sum", group)
        torch._dynamo.graph_break()  # the next frame is looked up after the other ranks have had a turn
        return total + dist.get_rank()

    def body(rank):
        group, _ = dist.new_subgroups(2)
        return step(on_device(1).to("hpu:0"), group).item()

    assert on_ranks(body, 4) == [1, 2, 7, 8]


def test_a_result_used_without_wait_tensor_is_a_race():
    def body(rank):
        return ops.all_reduce(on_device(1), "sum", dist.group.WORLD.group_name) + 1

    with pytest.raises(fakeaccel.StreamRaceError, match="all_reduce"):
        on_ranks(body)


def test_a_result_that_is_never_used_does_not_outlive_the_job():
    def body(rank):
        return weakref.ref(ops.all_reduce(on_device(1), "sum", dist.group.WORLD.group_name).untyped_storage())

    assert [storage() for storage in on_ranks(body)] == [None, None]
