"""In-process ranks as such: what they own, in which order they run, and how they end."""

import os
import signal
import subprocess
import sys
import threading
import time
import unittest

import pytest
import torch
import torch.distributed as dist

import fakeaccel
from tests.fakeaccel.jobs import on_device, on_ranks


def test_results_come_in_rank_order_and_are_ready_to_use():
    with torch.hpu.stream(torch.hpu.Stream()):
        given = torch.ones(1, device="hpu") * 2
    results = fakeaccel.spawn(lambda rank, tensor: tensor * rank, (given,), 3, seed=1)
    assert [each.item() for each in results] == [0, 2, 4]


def test_each_rank_has_torchruns_environment():
    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK"
    results = fakeaccel.spawn(lambda rank: [int(os.environ[name]) for name in names], nprocs=10)
    assert (results[7], results[9]) == ([7, 7, 10, 8, 0], [9, 1, 10, 2, 1])


def test_a_child_process_inherits_its_ranks_environment():
    def body(rank):
        if rank == 0:
            os.environ["ONLY_ON_0"] = "yes"
        dist.barrier()
        return subprocess.check_output("echo $RANK $ONLY_ON_0", shell=True, text=True).strip()

    assert on_ranks(body) == ["0 yes", "1"]
    assert subprocess.check_output("echo $RANK$ONLY_ON_0", shell=True) == b"\n"


def test_further_nodes_have_memory_of_their_own():
    def body(rank):
        held = torch.empty(2**20 if rank < 8 else 0, dtype=torch.uint8, device="hpu")
        dist.barrier()
        free, total = torch.hpu.mem_get_info()
        dist.barrier()
        return total - free >= 2**20, held

    assert [used for used, _ in on_ranks(body, 9)] == [True] * 8 + [False]


def test_the_callers_own_group_is_untouched():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert on_ranks(lambda rank: dist.get_world_size()) == [2, 2]
        assert torch._C._distributed_c10d._resolve_process_group("0") is dist.group.WORLD
    finally:
        dist.destroy_process_group()


def order_of_turns(seed):
    order = []

    def body(rank):
        for _ in range(3):
            order.append(rank)
            dist.all_reduce(on_device(1))

    on_ranks(body, 3, seed=seed)
    return tuple(order)


def test_a_seed_fixes_the_interleaving_and_others_change_it():
    orders = [order_of_turns(seed) for seed in range(6)]
    assert orders == [order_of_turns(seed) for seed in range(6)]
    assert len(set(orders)) == 6
    assert orders[0][:3] == (0, 1, 2)


def test_one_call_tries_many_seeds_and_names_the_one_that_fails():
    def body(rank):
        if rank:
            return dist.send(on_device(rank), 0)
        senders = [dist.recv(on_device(0)) for _ in range(2)]
        assert senders == [1, 2]
        return senders

    assert on_ranks(body, 3, seed=[0]) == {0: [[1, 2], None, None]}
    with pytest.raises(AssertionError) as caught:
        on_ranks(body, 3, seed=range(20))
    seed = int(caught.value.__notes__[0].removesuffix(".").rpartition("seed=")[2])
    with pytest.raises(AssertionError):
        on_ranks(body, 3, seed=seed)


def test_the_first_failure_is_raised_as_it_is_and_the_others_unwind():
    error, unwound = KeyError("mine"), []

    def body(rank):
        try:
            dist.barrier()
            if rank == 1:
                raise error
            while True:
                try:
                    dist.barrier()
                except Exception:
                    continue
        finally:
            unwound.append(rank)
            if rank == 2:
                raise ValueError("a later failure")

    with pytest.raises(KeyError) as caught:
        on_ranks(body, 3)
    assert caught.value is error
    assert error.__notes__ == ["Raised on rank 1 of 3, with seed=0."]
    assert sorted(unwound) == [0, 1, 2]
    assert on_ranks(lambda rank: rank) == [0, 1]


def test_exiting_with_0_is_returning():
    assert fakeaccel.spawn(lambda rank: sys.exit(0) if rank else "done") == ["done", None]
    with pytest.raises(SystemExit, match="3"):
        fakeaccel.spawn(lambda rank: sys.exit(3 * rank))


@pytest.mark.parametrize(
    "busy",
    [lambda: on_device(1).add_(1), lambda: None, lambda: time.sleep(60), dist.barrier],
    ids=["on_the_device", "in_python", "asleep", "in_collectives"],
)
def test_ctrl_c_ends_every_rank(busy):
    def body(rank):
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGINT)
        while True:
            busy()

    with pytest.raises(KeyboardInterrupt):
        on_ranks(body)
    assert on_ranks(lambda rank: rank) == [0, 1]


@pytest.mark.parametrize(
    ("kind", "phrase", "options"),
    [
        (ValueError, "from 1 to 4096, not 0", {"nprocs": 0}),
        (ValueError, "from 1 to 4096, not 4097", {"nprocs": 4097}),
        (TypeError, "nprocs must be an integer", {"nprocs": 2.0}),
        (TypeError, "seed must be an integer", {"seed": "7"}),
        (ValueError, "at least one", {"seed": []}),
        (TypeError, "args must be a tuple", {"args": 4}),
        (TypeError, "fn must be callable", {"fn": None}),
        (fakeaccel.FakeAccelError, "a rank cannot call spawn", {"fn": lambda rank: fakeaccel.spawn(print)}),
    ],
)
def test_bad_arguments_are_refused(kind, phrase, options):
    with pytest.raises(kind, match=phrase):
        fakeaccel.spawn(**{"fn": print} | options)


def test_hundreds_of_ranks():
    def body(rank):
        dist.all_reduce(tensor := on_device(rank))
        return tensor.item()

    assert on_ranks(body, 300) == [sum(range(300))] * 300


def test_every_rank_may_handle_a_signal():
    seen = []

    def body(rank):
        signal.signal(signal.SIGUSR1, lambda *_: seen.append(rank))
        with pytest.raises((OSError, ValueError)):
            signal.signal(signal.SIGKILL, print)
        dist.barrier()
        if rank == 0:
            os.kill(os.getpid(), signal.SIGUSR1)
        while len(seen) < 2:
            time.sleep(0.01)

    before = signal.getsignal(signal.SIGUSR1)
    on_ranks(body)
    assert (seen, signal.getsignal(signal.SIGUSR1)) == ([0, 1], before)


def test_running_out_of_threads_is_an_ordinary_failure(monkeypatch):
    def start(thread, start=threading.Thread.start):
        if thread.name == "rank 2":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr("fakeaccel._ranks.scheduler._start_thread", start)
    with pytest.raises(RuntimeError, match="can't start new thread"):
        on_ranks(lambda rank: dist.barrier(), 5)


def test_out_of_memory_says_what_other_ranks_hold():
    def body(rank):
        held = torch.empty(40 * 2**20, dtype=torch.uint8, device="hpu:0")
        dist.barrier()
        return held

    message = r"Others that share the device hold 4\d\.\d\d MiB"
    with fakeaccel.configure(memory=64 * 2**20), pytest.raises(torch.OutOfMemoryError, match=message):
        on_ranks(body)


@pytest.mark.parametrize("skip", [pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest])
@pytest.mark.parametrize("other", ["fails", "passes", "waits"])
def test_a_skip_stands_unless_another_rank_fails(skip, other):
    def body(rank):
        if rank == 0:
            raise skip("not here")
        if other == "waits":
            dist.barrier()
        assert other == "passes"

    with pytest.raises((AssertionError, skip)) as caught:
        on_ranks(body)
    assert caught.type is (AssertionError if other == "fails" else skip)
