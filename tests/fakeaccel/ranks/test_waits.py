"""Ranks that wait on something other than the backend."""

import asyncio
import concurrent.futures
import io
import multiprocessing
import queue
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import fakeaccel
from fakeaccel._ranks import watchdog
from tests.fakeaccel.jobs import on_device, on_ranks
from tests.support import run_python


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(watchdog, "_STUCK", 0.2)


@pytest.mark.parametrize("lock", [threading.Lock, threading.RLock, threading.Semaphore])
def test_a_rank_stuck_on_a_lock_is_reported(impatient, lock):
    held = lock()

    def body(rank):
        with held:
            dist.barrier()

    with pytest.raises(
        fakeaccel.DeadlockError, match=r"(?s)rank 0 +waits in barrier.*rank 1 +is stuck.*with held"
    ):
        on_ranks(body)


def test_a_slow_rank_is_not_taken_for_a_stuck_one(impatient):
    def body(rank):
        if rank:
            time.sleep(0.4)
            threading.Event().wait(0.4)
            end = time.monotonic() + 0.4
            while {}.get(0) or time.monotonic() < end:
                pass
        dist.barrier()

    on_ranks(body)


def test_ranks_may_wait_for_each_other_with_the_standard_library(tmp_path):
    letters, meeting = queue.Queue(), threading.Barrier(2)

    def main(rank):
        if rank:
            letters.put("hello")
            meeting.wait()
            time.sleep(0)
            return (tmp_path / "done").touch()
        letter = letters.get()
        meeting.wait()
        while not (tmp_path / "done").exists():
            time.sleep(0.001)
        return letter

    assert fakeaccel.spawn(main, seed=range(3)) == {seed: ["hello", None] for seed in range(3)}


@pytest.mark.parametrize("way", ["executor", "thread"])
def test_a_ranks_own_thread_may_make_its_calls(way):
    def body(rank):
        tensor = on_device(rank + 1)
        if way == "executor":
            with concurrent.futures.ThreadPoolExecutor() as pool:
                pool.submit(dist.all_reduce, tensor).result()
        else:
            (thread := threading.Thread(target=dist.all_reduce, args=(tensor,))).start()
            thread.join()
        return tensor.item()

    assert on_ranks(body, 3) == [6] * 3


def test_an_idle_thread_does_not_hide_a_deadlock():
    stop = threading.Event()

    def body(rank):
        threading.Thread(target=stop.wait, daemon=True).start()
        if rank:
            dist.barrier()

    with pytest.raises(fakeaccel.DeadlockError, match=r"rank 1 +waits in barrier"):
        on_ranks(body)
    stop.set()


def test_loader_workers_do_not_disturb_the_order_of_ranks():
    order = []

    def body(rank):
        for _ in torch.utils.data.DataLoader(range(3), num_workers=1, pin_memory=True):
            order.append(rank)

    on_ranks(body)
    assert order == [0, 0, 0, 1, 1, 1]


def test_breakpoint_works_in_a_rank(impatient, monkeypatch):
    import pdb

    class SlowKeyboard(io.StringIO):
        def readline(self):
            time.sleep(0.3)
            return super().readline()

    screen = io.StringIO()
    debugger = pdb.Pdb(stdin=SlowKeyboard("p rank * 111\ncontinue\n"), stdout=screen, readrc=False)
    monkeypatch.setattr(sys, "breakpointhook", debugger.set_trace)

    def body(rank):
        if rank:
            breakpoint()
        dist.barrier()

    on_ranks(body)
    assert "111" in screen.getvalue()


def test_a_rank_may_await_its_call_in_an_event_loop():
    def body(rank):
        asyncio.run(asyncio.to_thread(dist.all_reduce, tensor := on_device(rank + 1)))
        return tensor.item()

    assert on_ranks(body) == [3, 3]


def test_ranks_may_wait_for_each_other_with_multiprocessing():
    meeting, letters, (near, far) = (
        multiprocessing.Barrier(2),
        multiprocessing.Queue(),
        multiprocessing.Pipe(),
    )

    def main(rank):
        meeting.wait()
        if rank == 0:
            near.send(letters.get(timeout=60) + 1)
            return None
        letters.put(41)
        return far.recv()

    assert fakeaccel.spawn(main) == [None, 42]
    letters.close()


def test_a_semaphore_that_no_process_can_release_is_reported(impatient, monkeypatch):
    monkeypatch.setattr(multiprocessing, "active_children", list)  # other tests' pools may be alive
    meeting = multiprocessing.Barrier(3)
    with pytest.raises(fakeaccel.DeadlockError, match=r"(?s)stuck on a lock.*meeting.wait"):
        fakeaccel.spawn(lambda rank: meeting.wait())


def test_a_slow_process_is_not_taken_for_a_hang(impatient):
    def main(rank):
        async def wait_for_child():
            child = await asyncio.create_subprocess_exec(
                sys.executable, "-S", "-c", "import time; time.sleep(1)"
            )
            return await child.wait()

        return asyncio.run(wait_for_child())

    assert fakeaccel.spawn(main, nprocs=1) == [0]


def test_a_rank_may_poll_with_a_sleep_of_any_name_or_age():
    run_python(
        """
        import pickle, time
        from time import sleep as nap

        def closing_over(sleep):
            return lambda seconds: sleep(seconds)

        wrapped = closing_over(time.sleep)
        import fakeaccel, torch
        fakeaccel.install()

        def poll(rank, ready, *sleeps):
            ready.append(rank)
            for sleep in sleeps * 50:
                if len(ready) == 2:
                    return True
                sleep(0)

        for sleeps in ([lambda seconds: nap(seconds)], [wrapped], [time.sleep], [time.sleep, wrapped]):
            assert fakeaccel.spawn(poll, ([], *sleeps)) == [True, True]
        assert pickle.loads(pickle.dumps(time.sleep)) is time.sleep is nap
        assert torch.compile(lambda x: (time.sleep(0), x + 1)[1], backend="eager")(torch.ones(())) == 2
        """
    )


@pytest.mark.parametrize(
    ("seconds", "error"), [(-1, ValueError), (float("nan"), ValueError), ("1", TypeError)]
)
def test_a_sleep_in_a_rank_refuses_what_pythons_does(seconds, error):
    with pytest.raises(error):
        fakeaccel.spawn(lambda rank: time.sleep(seconds))


def test_a_rank_may_poll_in_an_event_loop():
    ready = []

    async def poll():
        for _ in range(100):
            if not ready:
                await asyncio.sleep(0.002)
        return bool(ready)

    assert fakeaccel.spawn(lambda rank: ready.append(1) if rank else asyncio.run(poll())) == [True, None]
