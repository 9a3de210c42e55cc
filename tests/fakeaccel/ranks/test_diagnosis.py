"""The errors of jobs that would hang, or silently go wrong."""

import datetime

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch.distributed import ReduceOp

import fakeaccel
from fakeaccel import CollectiveMismatchError, DeadlockError
from tests.fakeaccel.jobs import on_device, on_ranks
from tests.support import without_line_numbers


def message(kind, body, nprocs=2, **options):
    with pytest.raises(kind) as caught:
        on_ranks(body, nprocs, **options)
    return without_line_numbers(caught.value)


def ones(*shape, **options):
    return torch.ones(shape, device="hpu", **options)


def test_a_skipped_collective():
    def body(rank):
        dist.all_reduce(ones(1))
        if rank == 0:
            dist.all_reduce(ones(2))

    assert_expected_inline(
        message(DeadlockError, body, 4),
        """\
no rank can continue.
  rank 0     waits in all_reduce, call 2 of the default group, for ranks 1-3, at test_diagnosis.py:N  dist.all_reduce(ones(2))
  ranks 1-3  have returned without making that call
This run had seed=0.""",
    )


def test_a_cycle_of_sends():
    def body(rank):
        dist.send(ones(1), (rank + 1) % 3)

    assert_expected_inline(
        message(DeadlockError, body, 3, seed=7),
        """\
no rank can continue.
  rank 0  waits in send to rank 1, transfer 1 of the default group, at test_diagnosis.py:N  dist.send(ones(1), (rank + 1) % 3)
  rank 1  waits in send to rank 2, transfer 1 of the default group, at test_diagnosis.py:N  dist.send(ones(1), (rank + 1) % 3)
  rank 2  waits in send to rank 0, transfer 1 of the default group, at test_diagnosis.py:N  dist.send(ones(1), (rank + 1) % 3)
They wait in a cycle: rank 0 -> rank 1 -> rank 2 -> rank 0
This run had seed=7.""",
    )


def test_a_cycle_across_groups():
    def body(rank):
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1], group_desc="experts")]
        dist.all_reduce(ones(1), group=groups[rank])

    assert_expected_inline(
        message(DeadlockError, body),
        """\
no rank can continue.
  rank 0  waits in all_reduce, call 1 of group 1 (ranks 0-1), for rank 1, at test_diagnosis.py:N  dist.all_reduce(ones(1), group=groups[rank])
  rank 1  waits in all_reduce, call 1 of group 'experts' (ranks 0-1), for rank 0, at test_diagnosis.py:N  dist.all_reduce(ones(1), group=groups[rank])
They wait in a cycle: rank 0 -> rank 1 -> rank 0
This run had seed=0.""",
    )


def test_a_mismatch_shows_every_ranks_call():
    def body(rank):
        if rank == 2:
            dist.broadcast(ones(4), src=0)
        elif rank < 2:
            dist.all_reduce(ones(4))

    assert_expected_inline(
        message(CollectiveMismatchError, body, 4),
        """\
the ranks disagree on the op in call 1 of the default group.
  ranks 0-1  all_reduce(float32[4], SUM) at test_diagnosis.py:N  dist.all_reduce(ones(4))
  rank 2     broadcast(float32[4], root 0) at test_diagnosis.py:N  dist.broadcast(ones(4), src=0)
  rank 3     has not made that call
Every rank of a group must make the same collective calls, in the same order.
This run had seed=0.""",
    )


def test_a_mismatch_of_new_group():
    def body(rank):
        dist.new_group([0, 1] if rank < 2 else [2, 3])

    assert_expected_inline(
        message(CollectiveMismatchError, body, 4),
        """\
the ranks disagree on call 1 of new_group, in the default group.
  ranks 0-1  new_group([0, 1], backend='hccl') at test_diagnosis.py:N  dist.new_group([0, 1] if rank < 2 else [2, 3])
  ranks 2-3  new_group([2, 3], backend='hccl') at test_diagnosis.py:N  dist.new_group([0, 1] if rank < 2 else [2, 3])
Every rank must make every new_group call, with the same arguments, even for a group it is not in.
This run had seed=0.""",
    )


def images(rank):
    return ones(2, 2, 2, 2).contiguous(memory_format=torch.channels_last if rank else torch.contiguous_format)


def transfer(rank, tensor):
    (dist.recv if rank else dist.send)(tensor, 1 - rank)


MISMATCHES = [
    ("op", lambda rank: dist.barrier() if rank else dist.all_reduce(ones(1))),
    ("shape", lambda rank: dist.all_reduce(ones(2 + rank))),
    ("shape", lambda rank: dist.broadcast(ones(2 + rank, 3 - rank), 0)),
    ("shape", lambda rank: dist.all_gather([ones(1 + rank)] * 2, ones(1 + rank))),
    ("shape", lambda rank: dist.gather(ones(1 + rank), None if rank else [ones(1), ones(1)])),
    ("shape", lambda rank: dist.all_reduce(ones(2 + rank), async_op=True)),
    ("shape", lambda rank: transfer(rank, ones(2 + rank))),
    ("dtype", lambda rank: dist.all_reduce(ones(1, dtype=torch.int32 if rank else None))),
    ("dtype", lambda rank: transfer(rank, ones(1, dtype=torch.int32 if rank else None))),
    ("root", lambda rank: dist.broadcast(ones(1), rank)),
    ("reduction", lambda rank: dist.reduce(ones(1), 0, ReduceOp.MAX if rank else ReduceOp.MIN)),
    ("split sizes", lambda rank: dist.all_to_all_single(ones(3), ones(3), [1, 2], [1, 2])),
    ("split sizes", lambda rank: dist.all_to_all([ones(1), ones(1)], [ones(1), ones(2)])),
    ("number of tensors", lambda rank: dist.all_reduce_coalesced([ones(1) for _ in range(1 + rank)])),
    ("memory layout", lambda rank: dist.all_reduce(images(rank))),
    ("memory layout", lambda rank: transfer(rank, images(rank))),
]


@pytest.mark.parametrize(("subject", "body"), MISMATCHES)
def test_ranks_that_disagree(subject, body):
    text = message(CollectiveMismatchError, body, seed=3)
    assert all(
        part in text for part in (f"on the {subject}", "1 of the default group", "rank 0", "rank 1", "seed=3")
    )
    assert all("test_diagnosis.py:N" in line for line in text.splitlines() if line.startswith("  rank"))


def test_dimensions_of_size_one_do_not_matter():
    def body(rank):
        dist.all_reduce(tensor := ones(1) if rank else ones())
        return tensor.item()

    assert on_ranks(body) == [2, 2]


def others_part(whole):
    return whole.chunk(2)[1 - dist.get_rank()]


REFUSALS = [
    (fakeaccel.DeviceMismatchError, "device type cpu", lambda: dist.all_reduce(torch.ones(1))),
    (
        fakeaccel.DeviceMismatchError,
        "same device",
        lambda: dist.all_gather([ones(1), torch.ones(1)], ones(1)),
    ),
    (ValueError, "must be contiguous", lambda: dist.all_reduce(ones(2, 2).t())),
    (ValueError, "must be contiguous", lambda: dist.isend(ones(2, 2)[:, 0], 0)),
    (ValueError, "must be contiguous", lambda: dist.all_gather_into_tensor(ones(4)[::2], ones(1))),
    (ValueError, "and dense", lambda: dist.all_reduce(torch.ones(2).to_sparse().to("hpu"))),
    (ValueError, r"world_size \(2\) times", lambda: dist.all_gather_into_tensor(ones(3), ones(1))),
    (ValueError, r"world_size \(2\) times", lambda: dist.reduce_scatter_tensor(ones(1), ones(3))),
    (ValueError, "each of the 2 ranks", lambda: dist.all_gather([ones(1)], ones(1))),
    (ValueError, "size must be equal", lambda: dist.all_gather([ones(2), ones(2)], ones(1))),
    (ValueError, "size must be equal", lambda: dist.scatter(ones(1), [ones(1), ones(2)], dist.get_rank())),
    (ValueError, "invalid root rank 2", lambda: dist.broadcast(ones(1), 2)),
    (ValueError, "invalid peer rank -1", lambda: dist.send(ones(1), -1)),
    (ValueError, "one tensor only", lambda: dist.group.WORLD.allreduce([ones(1), ones(1)])),
    (ValueError, "nonempty", lambda: dist.group.WORLD.allgather_into_tensor_coalesced([], [ones(0)][:0])),
    (ValueError, "cannot work in place", lambda: dist.all_to_all_single(x := ones(2), x)),
    (ValueError, "cannot work in place", lambda: dist.all_to_all(x := [ones(1), ones(1)], x)),
    (ValueError, "only on part", lambda: dist.all_gather_into_tensor(x := ones(2), others_part(x))),
    (ValueError, "only on part", lambda: dist.reduce_scatter_tensor(others_part(x := ones(2)), x)),
    (TypeError, "same type", lambda: dist.all_gather_into_tensor(ones(2).long(), ones(1))),
    (TypeError, "BAND", lambda: dist.all_reduce(ones(1), ReduceOp.BAND)),
    (TypeError, "AVG", lambda: dist.all_reduce(ones(1).bool(), ReduceOp.AVG)),
    (RuntimeError, "divide equally", lambda: dist.all_to_all_single(ones(3), ones(3))),
    (RuntimeError, "total dim 0", lambda: dist.all_to_all_single(ones(3), ones(3), [1, 1], [1, 2])),
    (RuntimeError, "Number of tensor splits", lambda: dist.all_to_all_single(ones(3), ones(3), [3], [3])),
    (dist.DistBackendError, "constrained to", lambda: dist.all_reduce(torch.ones(1, device="hpu:7"))),
]


@pytest.mark.parametrize(("kind", "phrase", "call"), REFUSALS)
def test_illegal_input_is_refused_and_the_group_goes_on(kind, phrase, call):
    def body(rank):
        with pytest.raises(kind, match=f"(?s){phrase}.*rank {rank}, in the default group.*test_diagnosis.py"):
            call()
        dist.all_reduce(tensor := ones(1))
        return tensor.item()

    assert on_ranks(body, bind=True) == [2, 2]


def test_a_profile_may_lack_a_reduction():
    with fakeaccel.configure(profile="gaudi2"):
        text = message(fakeaccel.UnsupportedError, lambda rank: dist.all_reduce(ones(1), ReduceOp.AVG))
    assert "AVG" in text and "gaudi2" in text


def test_only_ranks_of_one_node_can_share_a_device():
    with fakeaccel.configure(profile="cuda"):
        on_ranks(lambda rank: dist.all_reduce(ones(1)), 9)
        text = message(dist.DistBackendError, lambda rank: dist.all_reduce(torch.ones(1, device="hpu:0")))
    assert "ranks 0-1 use hpu:0" in text


def test_ranks_may_catch_a_mismatch_and_go_on():
    def body(rank):
        with pytest.raises(CollectiveMismatchError):
            dist.all_reduce(ones(1 + rank))
        dist.all_reduce(tensor := ones(1))
        return tensor.item()

    assert on_ranks(body) == [2, 2]


def test_the_wait_with_a_timeout_is_the_one_that_ends():
    def body(rank):
        if rank == 1:
            with pytest.raises(DeadlockError):
                dist.irecv(ones(1), 0).wait(datetime.timedelta(hours=1))
        dist.barrier()

    on_ranks(body)


def test_a_call_that_nobody_waits_for_must_still_be_matched():
    text = message(DeadlockError, lambda rank: rank or dist.isend(ones(1), 1))
    assert "rank 0  waits in send to rank 1" in text


def test_a_world_larger_than_the_job():
    def main(rank):
        dist.init_process_group("hccl", rank=rank, world_size=4)

    with pytest.raises(DeadlockError, match="world_size is 4, but only 2 ranks were started"):
        fakeaccel.spawn(main)


def test_a_key_that_nobody_sets():
    text = message(DeadlockError, lambda rank: dist.group.WORLD.get_group_store().get("absent"))
    assert "ranks 0-1  wait in the store" in text and "absent" in text


def test_a_failed_collective_can_be_retried():
    def body(rank):
        try:
            dist.all_reduce(tensor := on_device(rank + 1))
        except dist.DistBackendError:
            dist.all_reduce(tensor)
        return tensor.item()

    with fakeaccel.inject("collective_error", rank=1):
        assert on_ranks(body) == [3, 3]


def test_the_survivors_of_a_dead_rank_get_an_error_that_they_can_handle():
    survivors = []

    def main(rank):
        dist.init_process_group("hccl")
        try:
            dist.all_reduce(ones(1))
        except dist.DistBackendError as error:
            survivors.append((rank, "rank 1 is lost" in str(error)))
        finally:
            if rank == 1:
                dist.all_reduce(ones(1))

    with (
        fakeaccel.inject("dead_rank", rank=1, op="all_reduce"),
        pytest.raises(RuntimeError, match="rank 1 was killed"),
    ):
        fakeaccel.spawn(main, nprocs=3)
    assert survivors == [(0, True), (2, True)]
