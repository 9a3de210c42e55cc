"""The futures of collectives, and how a rank waits for one."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

import torch

from fakeaccel._collectives import world
from fakeaccel._collectives.future_order import stamp
from fakeaccel._machine.regions import borrow
from fakeaccel._machine.state import local
from fakeaccel._machine.storages import allocate
from fakeaccel._ranks.pending import LOCK, Pending
from fakeaccel._ranks.ranks import Patience, Rank, here
from fakeaccel._ranks.waiting import idle, wait_briefly, wait_outside

if TYPE_CHECKING:
    from fakeaccel._collectives.work import Work

_GRACE = 1.0  # seconds that another process gets to arrive before the future is left pending


def future_of(work: Work, from_cpp: bool) -> Any:
    """The future of a call. It is complete, unless the other ranks need this one to go on first."""
    in_backward = torch._C._current_graph_task_id() != -1
    # C++ waits for a future where the baton cannot be passed, so it may get a pending one only if
    # the engine will call back first. Its hook for half precision takes only a typed one.
    must_finish = torch._C._current_autograd_node() is None if in_backward else from_cpp
    must_finish |= from_cpp and any(tensor.dtype is torch.float16 for tensor in work.tensors)
    if must_finish or all(wait_briefly(flight.call, _GRACE) for flight in work.flights):
        if from_cpp or in_backward:
            work.wait()
        value = _value(work)
        return torch._C.fork(lambda: value) if value and _is_flat(value) else _completed(value)

    future: Any = torch.futures.Future()
    completion = _complete_later(work, future)
    if in_backward:
        torch.autograd.Variable._execution_engine.queue_callback(lambda: _join(completion))
    return future


def _is_flat(value: list[Any]) -> bool:
    return all(isinstance(each, torch.Tensor) for each in value)


def _completed(value: object) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(value)
    return future


def _value(work: Work) -> list[Any]:
    tensors: list[Any] = work.result()
    if work.stream is None:
        return tensors
    if work.flights and work.flights[0].call.op == "all_gather" and not work.coalesced:
        tensors = [_stacked(tensors)]  # as NCCL's is, on which torch's quantization hooks rely
    stamp(tensors, work.mark)
    return tensors


def _stacked(tensors: list[torch.Tensor]) -> Any:
    if len({tensor.shape for tensor in tensors}) > 1:
        return tensors
    host = torch.stack([borrow(tensor) for tensor in tensors])
    stacked = allocate(local.streams[tensors[0].device.index], host.shape, host.stride(), host.dtype)
    borrow(stacked).copy_(host)
    return stacked


def _complete_later(work: Work, future: Any) -> Pending:
    """Have another thread of this rank wait for the call, and run the future's callbacks."""
    completion, streams, index = Pending(), dict(local.streams), local.index
    task = here.task

    def complete() -> None:
        local.streams.update(streams)
        local.index = index
        if task:
            world.adopt_groups(task.rank)
        failure = None
        try:
            work.wait()
            with torch.no_grad():
                future.set_result(_value(work))
        except Exception as error:
            future.set_exception(failure := error)
        finally:
            if task:
                world.forget_groups(task.rank)
            with LOCK:
                completion.finish(failure)

    if task:
        task.rank.completions.append(completion)
        task.rank.job.add_task(task.rank, complete, f"future of rank {task.rank.number}")
    else:
        threading.Thread(target=complete, name="future", daemon=True).start()
    return completion


def _join(completion: Pending) -> None:
    if task := here.task:
        task.rank.job.block(task, completion, Patience.ENDLESS)
        return _sweep(task.rank)
    wait_outside(completion, threading.TIMEOUT_MAX)
    if completion.error is not None:
        raise completion.error
    return None


def _sweep(rank: Rank) -> None:
    """Forget finished futures. Raise a failure, which a callback that ignores its value would swallow."""
    for completion in [each for each in rank.completions if each.done]:
        rank.completions.remove(completion)
        if completion.error is not None:
            raise completion.error


def await_all(rank: Rank) -> None:
    while rank.completions:
        _join(rank.completions[0])


def await_done(future: Any) -> None:
    """In an in-process rank, pass the baton until a future is complete."""
    if (task := here.task) is None or not task.takes_turns:
        return
    _sweep(task.rank)
    while not future.done():
        if task.rank.completions:
            task.rank.job.block(task, _first_of(task.rank.completions), Patience.ENDLESS)
        else:
            idle(task, lambda seconds: future.done() or wait_outside(Pending(), seconds), None, "a future")
        _sweep(task.rank)


def _first_of(completions: list[Pending]) -> Pending:
    first = Pending()
    for completion in completions:
        completion.wakers.append(first.finish)
    return first
