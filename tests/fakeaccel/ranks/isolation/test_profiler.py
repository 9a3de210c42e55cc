"""torch's profiler in ranks, which share the one that the process has."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.profiler import profile, schedule

import fakeaccel
from tests.fakeaccel.jobs import on_device, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events")


def profile_one_rank(chosen, **options):
    """How many `mul` and `div` the chosen rank's profile has, where only the other rank divides."""

    def body(rank):
        with profile(**options) if rank == chosen else contextlib.nullcontext() as record:
            dist.all_reduce(on_device(1))
            (torch.mul if rank == chosen else torch.div)(torch.ones(1), torch.ones(1))
            dist.all_reduce(on_device(1))
        return record and [each.name for each in record.events()]

    names = on_ranks(body)[chosen]
    return names.count("aten::mul"), names.count("aten::div")


@pytest.mark.parametrize("with_stack", [False, True])
@pytest.mark.parametrize("chosen", [0, 1])
def test_one_rank_profiles_its_own_ops(chosen, with_stack):
    assert profile_one_rank(chosen, with_stack=with_stack) == (1, 0)


@pytest.mark.parametrize("plan", [None, schedule(wait=1, warmup=1, active=2)])
def test_two_at_once_are_refused(plan):
    def body(rank):
        with profile(schedule=plan) as record:
            for _ in range(3):
                dist.all_reduce(on_device(1))
                record.step()

    with pytest.raises(fakeaccel.UnsupportedError, match=r"share one torch profiler, and rank \d is using"):
        on_ranks(body)
    assert profile_one_rank(1) == (1, 0)


def test_a_rank_cannot_take_it_from_the_caller():
    with profile(), pytest.raises(fakeaccel.UnsupportedError, match="the caller of spawn is using it"):
        profile_one_rank(0)


@pytest.mark.parametrize("plan", [None, schedule(wait=0, warmup=1, active=1)])
def test_it_stops_when_its_rank_ends(plan):
    fakeaccel.spawn(lambda rank: profile(schedule=plan).start())
    assert profile_one_rank(0) == (1, 0)
