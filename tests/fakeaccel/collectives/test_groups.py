import datetime
import importlib
import os
import socket
import sys

import pytest
import torch
import torch.distributed as dist

import fakeaccel
from fakeaccel._collectives.operands import OPS
from tests.fakeaccel.jobs import on_device, on_ranks


def total(value, group=None, device="hpu"):
    dist.all_reduce(tensor := torch.tensor(float(value), device=device), group=group)
    return tensor.item()


def test_the_device_maps_to_its_backend():
    assert [dist.get_default_backend_for_device(each) for each in ("hpu", "hpu:0", "cpu")] == [
        "hccl",
        "hccl",
        "gloo",
    ]


@pytest.mark.parametrize("backend", ["hccl", None, "hpu:hccl", "cpu:gloo,hpu:hccl"])
def test_a_lone_process_needs_no_spawn(backend):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert (dist.group.WORLD._get_backend_name(), total(2)) == ("hccl", 2)
        with pytest.raises(fakeaccel.DeadlockError, match="recv"):
            dist.irecv(on_device(0), 0).wait()
    finally:
        dist.destroy_process_group()


def test_subgroups_number_their_ranks_and_roots():
    def body(rank):
        group = dist.new_group([3, 1], sort_ranks=False)
        alone, _ = dist.new_subgroups(1)
        if rank % 2 == 0:
            return total(rank, alone)
        dist.broadcast(tensor := on_device(rank), src=1, group=group)
        dist.all_gather_into_tensor(both := on_device(0, 0), on_device(rank), group=group)
        return tensor.item(), both.tolist()

    assert on_ranks(body, 4) == [0, (1, [3, 1]), 2, (1, [3, 1])]


def test_members_alone_may_make_a_group_and_make_it_again():
    def body(rank):
        totals = []
        for _ in range(2 + rank // 2):
            group = dist.new_group([rank // 2 * 2, rank // 2 * 2 + 1], use_local_synchronization=True)
            totals.append(total(rank, group))
            dist.destroy_process_group(group)
        return totals

    assert on_ranks(body, 4) == [[1, 1]] * 2 + [[5, 5, 5]] * 2


def test_groups_split_and_split_again():
    def body(rank):
        half = dist.split_group(split_ranks=[[0, 1, 2], [3, 4, 5]])
        pair = dist.split_group(half, split_ranks=[[0, 2]])
        assert dist.group.WORLD.bound_device_id == half.bound_device_id == torch.device("hpu", rank)
        return total(rank, half), total(rank, pair) if rank % 3 != 1 else None

    assert on_ranks(body, 6, bind=True) == [(3, 2), (3, None), (3, 2), (12, 8), (12, None), (12, 8)]


def test_one_group_may_serve_the_host_and_the_device():
    def body(rank):
        assert (dist.get_backend(), dist.get_backend_config()) == ("cpu:gloo,hpu:hccl",) * 2
        on_host = dist.all_reduce(table := torch.ones(2, 2)[:, 0], async_op=True) if rank else None
        on_hpu = total(rank + 1)  # each backend has its own order of calls
        (on_host or dist.all_reduce(table := torch.ones(2), async_op=True)).wait()
        return on_hpu, table.tolist()

    assert on_ranks(body, backend="cpu:gloo,hpu:hccl") == [(3, [2, 2])] * 2


def test_a_gloo_group_is_served_in_process():
    def body(rank):
        group = dist.new_group(backend="gloo")
        dist.monitored_barrier(group, datetime.timedelta(seconds=1))
        return dist.get_backend(group), group.name(), total(rank, group, "cpu")

    assert on_ranks(body, 3) == [("gloo", "gloo", 3)] * 3


@pytest.mark.parametrize("method", ["env://", "tcp://127.0.0.1:1", "file://{}/store", "store"])
def test_destroy_and_init_again_by_any_method(method, tmp_path):
    def main(rank):
        totals = []
        for size in (3, 2, 3):
            if rank < size:
                how = (
                    {"store": dist.HashStore()}
                    if method == "store"
                    else {"init_method": method.format(tmp_path)}
                )
                dist.init_process_group("hccl", rank=2 - rank if size == 3 else rank, world_size=size, **how)
                totals.append(total(rank + 1))
                dist.destroy_process_group()
        return totals

    assert fakeaccel.spawn(main, nprocs=3) == [[6, 3, 6], [6, 3, 6], [6, 6]]


def test_ranks_on_different_ports_are_different_worlds():
    def main(rank):
        os.environ["MASTER_PORT"] = str(30000 + rank % 2)
        dist.init_process_group("hccl", rank=rank // 2, world_size=2)
        return total(rank)

    assert fakeaccel.spawn(main, nprocs=4) == [2, 4, 2, 4]


def test_two_ranks_cannot_take_one_number():
    with pytest.raises(
        fakeaccel.FakeAccelError, match="ranks 0 and 1 both joined the default group as rank 0"
    ):
        fakeaccel.spawn(lambda rank: dist.init_process_group("hccl", rank=0, world_size=2))


def test_a_destroyed_group_refuses_calls():
    def body(rank):
        dist.destroy_process_group(group := dist.new_group())
        group.allreduce(on_device(1))

    with pytest.raises(dist.DistBackendError, match="destroyed"):
        on_ranks(body)


def test_the_store_works_between_ranks(monkeypatch):
    monkeypatch.setenv("TORCH_DIST_INIT_BARRIER", "1")

    def body(rank):
        store = dist.distributed_c10d._get_default_store()
        if rank == 0:
            while not store.check(["ready"]):
                pass
            assert store.compare_set("ready", "yes", "seen") == b"seen"
            return store.get("answer"), store.delete_key("answer"), store.delete_key("answer")
        store.set("ready", "yes")
        store.append("answer", "4")
        return store.add("count", 2)

    assert on_ranks(body) == [(b"4", True, False), 2]


def test_no_c10d_op_is_left_to_the_stub():
    names = {
        name.removeprefix("c10d::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("c10d::")
    }
    on_ranks(lambda rank: None)
    assert names - set(OPS) == {"check_for_nan"}  # it takes no group
    assert all(
        torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{name}", "BackendSelect")
        for name in names & set(OPS)
    )


def test_the_stub_would_raise_rather_than_give_wrong_values():
    def body(rank):
        stub = dist.ProcessGroup._get_backend(dist.group.WORLD, torch.device("hpu"))
        with pytest.raises(RuntimeError):
            stub.allreduce([on_device(1)])

    on_ranks(body)


def test_an_op_may_be_called_directly():
    def body(rank):
        tensors, work = torch.ops.c10d.broadcast_([on_device(rank)], dist.group.WORLD.boxed(), 1, 0)
        dist.Work.unbox(work).wait()
        return tensors[0].item()

    assert on_ranks(body) == [1, 1]


def test_other_backends_keep_their_own_kernels():
    on_ranks(lambda rank: None)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert type(dist.group.WORLD) is dist.ProcessGroup
        dist.all_gather(parts := [torch.zeros(1)], torch.ones(1), async_op=True).wait()
        assert parts[0].item() == 1
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("seed", range(3))
def test_ranks_may_bring_a_tcp_store_of_their_own(seed):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, descriptor = listener.getsockname()[1], os.dup(listener.fileno())

    def main(rank):
        store = dist.TCPStore(
            "127.0.0.1", port, 3, rank == 1, master_listen_fd=descriptor if rank == 1 else None
        )
        dist.init_process_group("hccl", store=store, rank=rank, world_size=3)
        store.set(f"from {rank}", str(rank))
        letter = store.get(f"from {(rank + 1) % 3}")
        with pytest.raises(dist.DistStoreError):
            store.wait(["never"], datetime.timedelta(milliseconds=10))
        return letter, total(rank)

    assert fakeaccel.spawn(main, nprocs=3, seed=seed) == [(b"1", 3), (b"2", 3), (b"0", 3)]


@pytest.mark.parametrize(
    "call", [dist.all_reduce, lambda tensor: dist.broadcast(tensor, 0), lambda tensor: dist.send(tensor, 1)]
)
def test_the_cuda_profile_sends_no_int16(call):
    def body(rank):
        if rank == 0:
            with pytest.raises(fakeaccel.UnsupportedError, match=r"cuda profile cannot send torch\.int16"):
                call(on_device(1, dtype=torch.int16))
        dist.all_reduce(on_host := torch.ones(1, dtype=torch.int16))
        return on_host.item()

    with fakeaccel.configure(profile="cuda"):
        assert on_ranks(body, backend="cpu:gloo,hpu:hccl") == [2, 2]


def test_a_module_that_a_rank_imports_takes_no_ranks_group_for_its_default(tmp_path, monkeypatch):
    (tmp_path / "late_import.py").write_text(
        "import torch.distributed as dist\n"
        "def reduce(tensor, group=dist.group.WORLD):\n"
        "    assert dist.group.WORLD is not None\n"
        "    dist.all_reduce(tensor, group=group)\n"
        "    return tensor.item()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def body(rank):
        return importlib.import_module("late_import").reduce(on_device(rank + 1))

    assert [on_ranks(body), on_ranks(body, 3)] == [[3] * 2, [6] * 3]
    del sys.modules["late_import"]


def test_another_ranks_group_is_refused():
    shared = []

    def body(rank):
        shared.append(dist.new_group())
        dist.all_reduce(on_device(1), group=shared[0])

    for maker in ("rank 0", "a rank of an earlier spawn"):
        with pytest.raises(fakeaccel.FakeAccelError, match=f"uses a group object that {maker} made"):
            on_ranks(body)
