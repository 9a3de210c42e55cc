"""For each patch that schedules ranks or keeps them apart, a program that works only with it."""

import asyncio
import builtins
import gc
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import types
from time import sleep

import pytest
import torch

import fakeaccel
from fakeaccel._ranks.pending import LOCK
from tests.fakeaccel.patches.probing import in_child, on_ranks

_SECONDS = 2  # for which a wait that keeps the other rank from running holds up its trial


def _rank_0_waits(wait, end_wait):
    """`wait` must return something true, which it can only after rank 1 has called `end_wait`."""
    assert fakeaccel.spawn(lambda rank: end_wait() if rank else wait())[0]


def condition_waits():
    event = threading.Event()
    _rank_0_waits(lambda: event.wait(_SECONDS), event.set)


def thread_joins():
    event = threading.Event()
    (thread := threading.Thread(target=event.wait, daemon=True)).start()
    _rank_0_waits(lambda: thread.join(_SECONDS) or not thread.is_alive(), event.set)


def pipe_waits():
    near, far = multiprocessing.Pipe()

    def wait():
        # `Connection.poll` would get there through a selector too, which is another patch.
        threading.Timer(_SECONDS, far.send, [False]).start()
        return near.recv()

    _rank_0_waits(wait, lambda: far.send(True))


def semaphore_waits():
    semaphore = multiprocessing.Semaphore(0)
    _rank_0_waits(lambda: semaphore.acquire(timeout=_SECONDS), semaphore.release)


def event_loop_waits():
    ran = []
    _rank_0_waits(lambda: asyncio.run(asyncio.sleep(1)) or bool(ran), lambda: ran.append(1))


def yielding_sleep():
    ran = []
    _rank_0_waits(lambda: time.sleep(0) or bool(ran), lambda: ran.append(1))


def imported_sleep():
    ran = []
    _rank_0_waits(lambda: sleep(0) or bool(ran), lambda: ran.append(1))


def threads_of_each_rank():
    def body(rank):
        found = []
        (thread := threading.Thread(target=lambda: found.append(torch.distributed.get_rank()))).start()
        thread.join()
        return found

    assert on_ranks(body) == [[0], [1]]


def daemon_ranks():
    assert fakeaccel.spawn(lambda rank: threading.Thread().daemon) == [False, False]


def start_without_waiting():
    waits = []
    original = threading.Condition.wait
    threading.Condition.wait = lambda *args: waits.append(args) or original(*args)
    sys.setswitchinterval(10)  # a new thread cannot be up before its starter asks
    fakeaccel.spawn(lambda rank: None, nprocs=1)
    assert not waits


def fork_in_a_rank():
    def hold():
        with LOCK:
            held.release(), done.acquire()

    def body(rank):
        (thread := threading.Thread(target=hold)).start()
        held.acquire()
        free_in_child = in_child(lambda: LOCK.acquire(blocking=False))
        done.release(), thread.join()
        return free_in_child

    held, done = threading.Lock(), threading.Lock()
    held.acquire(), done.acquire()
    assert fakeaccel.spawn(body, nprocs=1) == [True]


def interrupt_busy_rank():
    def body(rank):
        if rank:
            raise KeyError
        try:
            time.sleep(0)
        finally:
            while not stop:
                pass

    stop = []
    with pytest.raises(KeyError):
        fakeaccel.spawn(body)
    assert not [thread for thread in threading.enumerate() if thread.name == "rank 0"]


def signals_of_each_rank():
    assert fakeaccel.spawn(lambda rank: signal.signal(signal.SIGUSR1, print)) == [signal.SIG_DFL] * 2


def abandoned_profiler():
    fakeaccel.spawn(lambda rank: torch.autograd.profiler.profile(use_kineto=True).__enter__(), nprocs=1)
    assert not torch.autograd.profiler._is_profiler_enabled


def garbage_allowance():
    assert fakeaccel.spawn(lambda rank: gc.get_threshold()[0], nprocs=3)[0] == 3 * gc.get_threshold()[0]


def _is_kept_apart(change, read):
    """What rank 0 changes shows neither to rank 1 nor to the caller."""
    before = read()
    assert fakeaccel.spawn(lambda rank: read() if rank else change())[1] == before == read()


def flags_of_each_rank():
    _is_kept_apart(lambda: torch.set_default_dtype(torch.float64), torch.get_default_dtype)


def environment_of_each_rank():
    assert fakeaccel.spawn(lambda rank: os.environ["RANK"]) == ["0", "1"]


def generators_of_each_rank():
    assert fakeaccel.spawn(lambda rank: random.random()) == fakeaccel.spawn(lambda rank: random.random())


def python_globals():
    _is_kept_apart(lambda: setattr(builtins, "print", None), lambda: builtins.print)


def torch_globals():
    hooks = torch.nn.modules.module
    _is_kept_apart(
        lambda: hooks.register_module_forward_hook(print), lambda: len(hooks._global_forward_hooks)
    )


def users_globals():
    library = sys.modules["library"] = types.ModuleType("library")
    library.cache = []
    fakeaccel.rank_local("library:cache")
    _is_kept_apart(lambda: library.cache.append(1), lambda: len(library.cache))


def libraries_globals():
    prints = sys.modules["torchmetrics.utilities.prints"] = types.ModuleType("prints")
    prints.rank_zero_only = types.SimpleNamespace(rank=0)
    assert fakeaccel.spawn(lambda rank: prints.rank_zero_only.rank) == [0, 1]
