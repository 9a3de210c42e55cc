"""The scheduler by itself, with no process group and nothing kept apart."""

import functools

import pytest

from fakeaccel import DeadlockError
from fakeaccel._ranks import diagnosis
from fakeaccel._ranks.pending import LOCK, Pending
from fakeaccel._ranks.scheduler import Job, Rank, WaitMode, here


def run(*bodies, seed=0, **options):
    """Each body is one rank, and is given the job and its task."""
    job = Job(seed, diagnosis.verdict, **options)
    for number, body in enumerate(bodies):
        job.ranks.append(rank := Rank(job, number))
        job.add_task(rank, functools.partial(lambda body: body(job, here.task), body), f"rank {number}")
    job.begin()
    assert job.over.acquire(timeout=60)
    for thread in job.threads:
        thread.join()
    if job.failure:
        raise job.failure


def turns(seed):
    order = []

    def body(job, task):
        for _ in range(3):
            order.append(task.rank.number)
            job.pause(task)

    run(body, body, body, seed=seed)
    return order


def test_with_seed_0_the_ranks_go_round_and_any_other_repeats():
    assert turns(0) == [0, 1, 2] * 3
    assert turns(5) == turns(5) != turns(0)


def test_a_rank_goes_on_once_another_has_finished_what_it_waits_for():
    pending, events = Pending(), []

    def waiter(job, task):
        job.block(task, pending, WaitMode.FOREVER)
        events.append("woken")

    def finisher(job, task):
        with LOCK:
            pending.finish()
        events.append("finished")

    run(waiter, finisher, before_turn=lambda rank: events.append(rank.number))
    assert events == [0, 1, "finished", 0, "woken"]


def test_an_optional_wait_ends_when_nobody_else_can_run():
    events = []

    def waiter(job, task):
        job.block(task, Pending(), WaitMode.WHILE_OTHERS_RUN)
        events.append("went on")

    run(waiter, lambda job, task: events.append("other"))
    assert events == ["other", "went on"]


def test_a_deadlock_is_raised_in_the_rank_with_a_timeout():
    def waits(mode):
        return lambda job, task: job.block(task, Pending(), mode)

    with pytest.raises(DeadlockError, match="ranks 0-1  wait in a future") as caught:
        run(waits(WaitMode.FOREVER), waits(WaitMode.WITH_TIMEOUT))
    assert caught.value.__notes__ == ["Raised on rank 1 of 2, with seed=0."]


def test_a_failure_unwinds_the_ranks_that_wait():
    unwound = []

    def waiter(job, task):
        try:
            job.block(task, Pending(), WaitMode.FOREVER)
        finally:
            unwound.append(task.rank.number)

    with pytest.raises(ZeroDivisionError):
        run(waiter, lambda job, task: 1 / 0)
    assert unwound == [0]
