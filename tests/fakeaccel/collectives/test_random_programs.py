"""Random programs of collectives and transfers, against a plain model of who can proceed.

A rank's program is a list of calls and of waits for them. The model knows three rules:
a collective is complete once every member of its group has made it, a transfer once both halves are made,
and a wait also covers the earlier calls on the same communicator.
"""

import collections
import random
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

import fakeaccel
from tests.fakeaccel.jobs import on_ranks

SIZE = 3
GROUPS = (0, 1, 2), (0, 1), (1, 2)
SEEDS = range(150)


class Call(NamedTuple):
    op: str  # "all_reduce", "send" or "recv"
    group: tuple[int, ...]
    peer: int | None
    value: int  # unique, so that a tensor that reaches the wrong call shows


class Wait(NamedTuple):
    call: Call


def make_programs(rng):
    """Programs that agree on one order of calls, and then a few slips."""
    programs = [[] for _ in range(SIZE)]
    values = iter(rng.sample(range(1, 10_000), 30))
    for _ in range(rng.randint(3, 8)):
        group = rng.choice(GROUPS)
        if rng.random() < 0.4:
            parts = [(rank, "all_reduce", None) for rank in group]
        else:
            sender, receiver = rng.sample(group, 2)
            parts = [(sender, "send", receiver), (receiver, "recv", sender)]
        for rank, op, peer in parts:
            programs[rank].append(Call(op, group, peer, next(values)))
    for _ in range(rng.randint(0, 6)):
        if calls := rng.choice(programs):
            calls.insert(rng.randrange(len(calls)), calls.pop(rng.randrange(len(calls))))
    if rng.random() < 0.1 and (calls := rng.choice(programs)):
        calls.pop(rng.randrange(len(calls)))
    for steps in programs:
        for call in list(steps):
            after = steps.index(call) + 1
            steps.insert(rng.choice([after, rng.randint(after, len(steps))]), Wait(call))
    return programs


def meeting_of(rank, call):
    """What a call shares with those that it meets, but for its turn among its like."""
    if call.op == "all_reduce":
        return call.group, None
    return call.group, (rank, call.peer) if call.op == "send" else (call.peer, rank)


def predict(programs, eager):
    """What each call's tensor holds at its wait, rank by rank, or None if some rank cannot finish."""
    meetings, places = collections.defaultdict(list), {}
    turns, made, results = collections.Counter(), [[] for _ in programs], [[] for _ in programs]

    def is_complete(call):
        return len(meetings[places[call]]) == (len(call.group) if call.op == "all_reduce" else 2)

    def communicator(call):
        return call.group, None if eager else call.peer

    def proceed(rank, step):
        if isinstance(step, Call):
            turns[rank, meeting_of(rank, step)] += 1
            places[step] = meeting_of(rank, step), turns[rank, meeting_of(rank, step)]
            meetings[places[step]].append(step)
            made[rank].append(step)
            return True
        call = step.call
        earlier = made[rank][: made[rank].index(call)]
        covered = [each for each in earlier if communicator(each) == communicator(call)]
        if not all(map(is_complete, [call, *covered])):
            return False
        results[rank].append(sum(each.value for each in meetings[places[call]] if each.op != "recv"))
        return True

    left = [collections.deque(steps) for steps in programs]
    while ready := next(
        (steps for rank, steps in enumerate(left) if steps and proceed(rank, steps[0])), None
    ):
        ready.popleft()
    return None if any(left) else results


def run(rank, programs):
    groups = {ranks: dist.new_group(list(ranks)) if len(ranks) < SIZE else None for ranks in GROUPS}
    started, results = {}, []
    for step in programs[rank]:
        if isinstance(step, Wait):
            work, tensor = started[step.call]
            work.wait()
            results.append(tensor.item())
            continue
        tensor, group = torch.tensor([step.value], device="hpu"), groups[step.group]
        if step.op == "all_reduce":
            work = dist.all_reduce(tensor, group=group, async_op=True)
        else:
            work = (dist.isend if step.op == "send" else dist.irecv)(tensor, step.peer, group)
        started[step] = work, tensor
    return results


@pytest.mark.parametrize("eager", [False, True], ids=["lazy", "device_id"])
def test_a_job_ends_or_deadlocks_as_the_model_says(eager):
    deadlocks = 0
    for seed in SEEDS:
        programs = make_programs(random.Random(seed))
        try:
            actual = on_ranks(
                lambda rank, programs=programs: run(rank, programs), SIZE, seed=seed, bind=eager
            )
        except fakeaccel.DeadlockError:
            actual = None
            deadlocks += 1
        assert actual == predict(programs, eager), f"seed {seed}: {programs}"
    assert len(SEEDS) / 5 < deadlocks < len(SEEDS) * 4 / 5
