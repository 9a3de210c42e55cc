"""Streams that several threads share."""

import concurrent.futures
import itertools
import sys
import threading

import pytest
import torch

from tests.fakeaccel.module.test_streams import Witness


def in_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def interleave(first, second, at):
    """Run `second` on another thread, at a line of `first`. Returns whether `first` has that many lines."""
    lines, thread = itertools.count(), threading.Thread(target=second)

    def trace(frame, event, arg):
        if event == "line" and next(lines) == at:
            thread.start()
            thread.join(0.002)  # it may be waiting for a lock that `first` holds
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        first()
    finally:
        sys.settrace(previous)
    if thread.ident is None:
        return False
    thread.join()
    return True


@pytest.mark.parametrize(
    "use",
    [
        lambda main: main.record_event(),
        lambda main: main.wait_stream(torch.hpu.Stream()),
        lambda main: main.synchronize(),
    ],
    ids=["record", "wait", "synchronize"],
)
def test_a_wait_is_not_lost_to_another_threads_use_of_the_stream(ready, main, side, use):
    x = ready(1)
    for line in itertools.count():
        side.wait_stream(main)
        with side:
            x.add_(1)
        if not interleave(lambda: use(main), lambda: main.wait_stream(side), line):
            break
        assert x.item() == line + 2
    assert line > 5


def test_a_download_is_there_after_a_sync_that_another_thread_also_makes(ready, main, side):
    x, host, seen = ready(1), torch.zeros(1).pin_memory(), []
    array = host.numpy()

    def read():
        main.synchronize()
        seen.append(array.item())

    for line in itertools.count():
        with side:
            host.copy_(x, non_blocking=True)
        main.wait_stream(side)
        if not interleave(side.synchronize, read, line):
            break
    assert seen == [1] * line


def make_nodes(count):
    x = torch.ones((), requires_grad=True)
    for _ in range(count):
        x.neg()


@pytest.mark.parametrize("earlier_nodes", [0, 50])
@pytest.mark.parametrize("forward_on_side", [False, True])
def test_backward_from_another_thread_runs_on_the_stream_of_its_forward(
    ready, main, side, forward_on_side, earlier_nodes
):
    weight, log = ready(2).requires_grad_(), []
    ours, theirs = (side, main) if forward_on_side else (main, side)

    def backward(loss):
        with theirs:
            make_nodes(earlier_nodes)
            loss.backward()

    def train():
        with ours:
            for _ in range(3):
                loss = Witness.apply(weight * weight, log).sum()
                in_thread(lambda: backward(loss))  # noqa: B023
                assert weight.grad.tolist() == [4, 4]
                weight.grad = None

    in_thread(train)
    assert log == [True] * 6


def test_backward_from_another_thread_follows_a_forward_over_two_streams(ready, main, side):
    weight, log = ready(2).requires_grad_(), []
    first = Witness.apply(weight, log)
    side.wait_stream(main)
    with side:
        second = Witness.apply(first, log)
    main.wait_stream(side)
    in_thread(Witness.apply(second, log).sum().backward)
    assert log == [True] * 6
    assert weight.grad.tolist() == [8, 8]
