"""Asynchronous calls: their order on streams, and their futures."""

import datetime
import operator

import pytest
import torch
import torch.distributed as dist

import fakeaccel
from tests.fakeaccel.jobs import on_device, on_ranks

WAYS_TO_WAIT = {
    "wait": lambda work: work.wait(),
    "wait_with_timeout": lambda work: work.wait(datetime.timedelta(seconds=1)),
    "synchronize": lambda work: work.synchronize(),
    "block_current_stream": lambda work: work.block_current_stream(),
    "device_sync": lambda work: torch.hpu.synchronize(),
    "poll": lambda work: any(iter(lambda: not work.is_completed(), False)),
    "future": lambda work: work.get_future().wait(),
    "chained_future": lambda work: work.get_future().then(lambda future: future.value()).wait(),
    "wait_all": lambda work: torch.futures.wait_all([work.get_future()]),
    "collect_all": lambda work: torch.futures.collect_all([work.get_future()]).wait(),
    "later_collective": lambda work: dist.barrier(),
}


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
def test_each_way_to_wait_gives_the_values_without_a_race(way):
    def body(rank):
        work = dist.all_reduce(tensor := on_device(rank + 1), async_op=True)
        WAYS_TO_WAIT[way](work)
        assert work.is_success()
        return tensor.mul_(2).item()

    assert on_ranks(body, 3) == [12] * 3


TOUCHES = {
    "read_output": lambda work, source, target: target.sum(),
    "copy_output_to_host": lambda work, source, target: target.cpu(),
    "write_input": lambda work, source, target: source.zero_(),
    "after_get_future": lambda work, source, target: (work.get_future(), target.sum()),
    "after_stream_sync": lambda work, source, target: (
        torch.hpu.current_stream().synchronize(),
        target.sum(),
    ),
}


@pytest.mark.parametrize("touch", TOUCHES)
def test_touching_the_tensors_before_the_wait_is_a_race(touch):
    def body(rank):
        source, target = on_device(rank), on_device(0, 0)
        TOUCHES[touch](dist.all_gather_into_tensor(target, source, async_op=True), source, target)

    with pytest.raises(fakeaccel.StreamRaceError, match=r"(?s)all_gather_into_tensor.*wait\(\)"):
        on_ranks(body)


def test_a_wait_orders_only_its_own_stream():
    def body(rank):
        work = dist.all_reduce(tensor := on_device(1), async_op=True)
        with torch.hpu.stream(torch.hpu.Stream()):
            work.wait()
        tensor.sum()

    with pytest.raises(fakeaccel.StreamRaceError, match="all_reduce"):
        on_ranks(body)


def test_a_collective_does_not_wait_for_a_side_stream():
    def body(rank):
        with torch.hpu.stream(torch.hpu.Stream()):
            tensor = torch.ones(1, device="hpu") * 2
        dist.all_reduce(tensor)

    with pytest.raises(fakeaccel.StreamRaceError, match="all_reduce"):
        on_ranks(body)


def test_reading_an_input_and_dropping_it_are_no_races():
    def body(rank):
        source, target = on_device(rank), on_device(0, 0)
        work = dist.all_gather_into_tensor(target, source, async_op=True)
        doubled = source * 2
        del source
        doubled = doubled + 1
        work.wait()
        return target.tolist()

    assert on_ranks(body) == [[0, 1]] * 2


def test_calls_on_one_tensor_follow_each_other_without_waits():
    def body(rank):
        tensor = on_device(1)
        [dist.all_reduce(tensor, async_op=True) for _ in range(3)][-1].wait()
        return tensor.item()

    assert on_ranks(body) == [8, 8]


def test_a_call_returns_before_the_others_make_it():
    def body(rank):
        tensor, token = on_device(rank + 1), on_device(0)
        if rank == 1:
            dist.recv(token, 0)
        work = dist.all_reduce(tensor, async_op=True)
        doubled = work.get_future().then(lambda future: future.value()[0] * 2)
        if rank == 0:
            assert not work.is_completed()
            assert not doubled.done()
            dist.send(token, 1)
        return doubled.wait().item()

    assert all(on_ranks(body, seed=seed) == [6, 6] for seed in range(4))


def test_a_callback_may_complete_a_future_of_the_users():
    def body(rank):
        own, tensor = torch.futures.Future(), on_device(0)
        dist.irecv(tensor, 1 - rank).get_future().add_done_callback(lambda _: own.set_result(tensor + 1))
        dist.send(on_device(rank * 10), 1 - rank)
        return own.wait().item()

    assert on_ranks(body) == [11, 1]


def test_the_future_of_all_gather_holds_one_stacked_tensor():
    def body(rank):
        work = dist.all_gather([on_device(0), on_device(0)], on_device(rank), async_op=True)
        return [each.tolist() for each in work.get_future().wait()], [each.item() for each in work.result()]

    assert on_ranks(body) == [([[[0], [1]]], [0, 1])] * 2


def test_a_future_that_never_completes_is_a_deadlock():
    def body(rank):
        if rank == 0:
            dist.all_reduce(on_device(1), async_op=True).get_future().then(lambda future: None).wait()

    with pytest.raises(fakeaccel.DeadlockError, match=r"rank 0 +waits in all_reduce"):
        on_ranks(body)


def test_polling_for_a_call_that_cannot_end_is_a_deadlock(monkeypatch):
    monkeypatch.setattr("fakeaccel._collectives.work._POLL_SECONDS", 0.05)

    def body(rank):
        if rank == 0:
            WAYS_TO_WAIT["poll"](dist.all_reduce(on_device(1), async_op=True))

    with pytest.raises(fakeaccel.DeadlockError, match=r"rank 0 +waits in all_reduce"):
        on_ranks(body)


def test_only_a_barrier_makes_the_host_wait():
    def body(rank):
        tensor = on_device(1)
        with fakeaccel.forbid_sync():
            dist.all_reduce(tensor)
            dist.all_reduce(tensor, async_op=True).wait()
            with pytest.raises(fakeaccel.HostSyncError, match="barrier"):
                dist.barrier()

    on_ranks(body)


def test_futures_of_a_barrier_and_of_an_uneven_gather():
    def body(rank):
        dist.barrier(async_op=True).get_future().wait()
        work = dist.all_gather(
            [on_device(0), on_device(0, 0)], on_device(*[rank] * (rank + 1)), async_op=True
        )
        return [each.tolist() for each in work.get_future().wait()[0]]

    assert on_ranks(body) == [[[0], [1, 1]]] * 2


def test_a_future_that_another_rank_completes_may_be_waited_for():
    shared = torch.futures.Future()
    assert fakeaccel.spawn(lambda rank: shared.set_result(7) if rank else shared.wait()) == [7, None]


def test_a_mismatch_reaches_a_pending_future_that_nobody_waits_for():
    def body(rank):
        if rank:
            dist.recv(on_device(0), 0)
        dist.all_reduce(torch.ones(1 + rank, device="hpu"), async_op=True).get_future()
        if not rank:
            dist.send(on_device(0), 1)

    with pytest.raises(fakeaccel.CollectiveMismatchError):
        on_ranks(body)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_future_stays_pending_however_it_is_asked_for(dtype):
    def body(rank):
        tensor, token = on_device(1, dtype=dtype), on_device(0)
        if rank:
            dist.recv(token, 0)
        future = operator.methodcaller("get_future")(dist.all_reduce(tensor, async_op=True))
        if not rank:
            dist.send(token, 1)
        return future.wait()[0].item()

    assert on_ranks(body) == [2, 2]
