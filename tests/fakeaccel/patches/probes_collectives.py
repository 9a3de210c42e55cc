"""For each patch of the collective backend, a program that works only with it."""

import concurrent.futures
import datetime
import os
import tempfile
import time

import torch
import torch.distributed as dist

import fakeaccel
from tests.fakeaccel.patches.probing import on_ranks


def group_creation():
    device = torch.device("hpu", 1)
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    assert dist.group.WORLD.bound_device_id == device


def transfer_batches():
    def main(rank):
        dist.init_process_group("cpu:gloo,hpu:hccl")
        for device, count in ((f"hpu:{rank}", 1), ("cpu", 2)):
            ops = [dist.P2POp(op, torch.ones(1, device=device), 1 - rank) for op in (dist.isend, dist.irecv)]
            assert len([work.wait() for work in dist.batch_isend_irecv(ops)]) == count

    fakeaccel.spawn(main)


def in_process_stores():
    def main(rank, path):
        dist.init_process_group("hccl", f"file://{path}", rank=rank, world_size=2)
        dist.group.WORLD.get_group_store().set("key", "value")
        assert not os.path.exists(path)

    with tempfile.TemporaryDirectory() as folder:
        fakeaccel.spawn(main, (f"{folder}/store",))


def users_stores():
    store = dist.HashStore()
    store.set_timeout(datetime.timedelta(seconds=0.1))
    assert fakeaccel.spawn(lambda rank: store.set("key", "1") if rank else store.get("key")) == [b"1", None]


def mesh_of_each_rank():
    first, second = on_ranks(lambda rank: dist.init_device_mesh("hpu", (2,)))
    assert first != second


def compiled_code_of_each_rank():
    add_rank = torch.compile(lambda tensor: tensor + dist.get_rank(), backend="eager")
    assert on_ranks(lambda rank: add_rank(torch.zeros(())).item()) == [0, 1]


def device_futures():
    def body(rank):
        return dist.all_reduce(torch.ones(1, device="hpu"), async_op=True).get_future().wait()[0].item()

    assert on_ranks(body) == [2, 2]


def ddp_pinned_memory():
    def body(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to("hpu"), static_graph=True)
        model(torch.ones(1, device="hpu")).backward()

    on_ranks(body)


def one_profiler():
    def body(rank):
        with torch.autograd.profiler.profile(use_kineto=True):
            dist.barrier()

    try:
        on_ranks(body)
    except fakeaccel.UnsupportedError:
        return
    raise AssertionError("two ranks used the profiler at once")


def collective_backend():
    assert dist.get_default_backend_for_device("hpu") == "hccl"
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)


def _sum_of_ones(rank):
    gathered = torch.zeros(2, device="hpu")
    dist.all_gather_into_tensor(gathered, torch.ones(1, device="hpu"))
    return gathered.sum().item()


def collective_kernels():
    assert on_ranks(_sum_of_ones) == [2, 2]


def groups_of_each_rank():
    assert on_ranks(lambda rank: dist.barrier() or dist.get_rank()) == [0, 1]


def groups_follow_their_rank():
    def body(rank):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            found = pool.submit(
                torch._C._distributed_c10d._resolve_process_group, dist.group.WORLD.group_name
            )
            return found.result().rank()

    assert on_ranks(body) == [0, 1]


def shared_rank_tables():
    def body(rank):
        dist.barrier()
        return dist.distributed_c10d._world.pg_group_ranks[dist.group.WORLD]

    first, second = on_ranks(body)
    assert first is second


def future_marks():
    def body(rank):
        future = dist.all_reduce(torch.ones(1, device="hpu"), async_op=True).get_future()
        return (future.wait()[0] * 2).item()

    assert on_ranks(body) == [4, 4]


def ddp_builtin_hooks():
    """Rank 0 reaches its hook while rank 1 sleeps, and so before the call can be complete."""

    def body(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to("hpu"))
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        loss = model(torch.full((1,), 2.0 * rank, device="hpu"))
        if rank:
            time.sleep(0.01), time.sleep(0.01)
        loss.backward()
        return model.module.weight.grad.item()

    assert on_ranks(body) == [1, 1]


def compiled_code_of_ended_ranks():
    def add_one(tensor):
        return tensor + 1

    compiled = torch.compile(add_one, backend="eager")
    fakeaccel.spawn(lambda rank: compiled(torch.zeros(())))
    assert not torch._C._dynamo.eval_frame._debug_get_cache_entry_list(add_one.__code__)


def ddp_model_comparison():
    def main(rank):
        dist.init_process_group("hccl")
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to("hpu"))
        return torch.hpu.memory_stats()["allocation.all.allocated"]

    assert fakeaccel.spawn(main, nprocs=9)[0] == fakeaccel.spawn(main, nprocs=12)[0]
