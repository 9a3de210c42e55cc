import pytest
import torch
import torch.distributed as dist

import fakeaccel
from tests.fakeaccel.jobs import on_device, on_ranks


def test_messages_between_two_ranks_keep_their_order():
    def body(rank):
        tensors = [on_device(0 if rank else value) for value in (1, 2, 3)]
        for work in reversed([dist.irecv(each, 0) if rank else dist.isend(each, 1) for each in tensors]):
            work.wait()
        return [each.item() for each in tensors]

    assert on_ranks(body) == [[1, 2, 3]] * 2


def test_a_halo_exchange_within_one_tensor():
    def body(rank):
        row = on_device(-1, rank, rank + 10, -1)
        left, right = (rank - 1) % 3, (rank + 1) % 3
        works = [dist.irecv(row[:1], left), dist.irecv(row[3:], right)]
        works += [dist.isend(row[1:2], left), dist.isend(row[2:3], right)]
        for work in works:
            work.wait()
        return row.tolist()

    assert on_ranks(body, 3) == [[12, 0, 10, 1], [10, 1, 11, 2], [11, 2, 12, 0]]


def test_a_receive_from_any_rank_says_who_sent():
    def body(rank):
        if rank:
            return dist.send(on_device(rank * 10), 0)
        return [(dist.recv(tensor := on_device(0)), tensor.item()) for _ in range(3)]

    orders = [on_ranks(body, 4, seed=seed)[0] for seed in range(4)]
    assert all(sorted(order) == [(1, 10), (2, 20), (3, 30)] for order in orders)
    assert len({tuple(order) for order in orders}) > 1


def test_a_flat_buffer_receives_any_shape_and_a_transpose_its_like():
    matrix = torch.arange(6.0).reshape(2, 3)

    def body(rank):
        if rank == 0:
            return dist.send(matrix.to("hpu"), 1), dist.send(matrix.to("hpu").t(), 1)
        dist.recv(flat := torch.empty(6, device="hpu"), 0)
        dist.recv(transposed := torch.empty(2, 3, device="hpu").t(), 0)
        return flat.cpu(), transposed.cpu()

    torch.testing.assert_close(on_ranks(body)[1], (matrix.flatten(), matrix.t()))


def swap_by_tag(device):
    def body(rank):
        tensors = {
            tag: torch.tensor([0 if rank else tag], device=device) for tag in ((2, 1) if rank else (1, 2))
        }
        start = dist.irecv if rank else dist.isend
        for work in [start(tensor, 1 - rank, tag=tag) for tag, tensor in tensors.items()]:
            work.wait()
        return {tag: tensor.item() for tag, tensor in tensors.items()}

    return on_ranks(body, backend="cpu:gloo,hpu:hccl")


def test_tags_pair_messages_on_the_host():
    assert swap_by_tag("cpu") == [{1: 1, 2: 2}] * 2


def test_relying_on_tags_is_a_mismatch_on_the_device():
    with pytest.raises(fakeaccel.CollectiveMismatchError, match="ignores tags"):
        swap_by_tag("hpu")


def test_a_reply_may_be_awaited_before_its_request_is_sent():
    def body(rank):
        tensor = on_device(0)
        if rank:
            dist.recv(tensor, 0)
            return dist.send(tensor + 1, 0)
        reply = dist.irecv(tensor, 1)
        dist.send(on_device(41), 1)
        reply.wait()
        return tensor.item()

    assert on_ranks(body) == [42, None]


def pass_on(rank, size):
    """Receive from the previous rank and send to the next, but wait only for the send."""
    dist.irecv(tensor := on_device(-1), (rank - 1) % size)
    dist.isend(on_device(rank), (rank + 1) % size).wait()
    return tensor.item()


def test_waiting_for_a_send_says_nothing_of_a_receive_from_another_rank():
    with pytest.raises(fakeaccel.StreamRaceError, match="recv"):
        on_ranks(lambda rank: pass_on(rank, 3), 3)


def test_the_transfers_of_a_pair_of_ranks_share_a_stream():
    assert on_ranks(lambda rank: pass_on(rank, 2), seed=range(4)) == {seed: [1, 0] for seed in range(4)}


def test_with_device_id_all_transfers_share_the_groups_stream():
    results = on_ranks(lambda rank: pass_on(rank, 3), 3, seed=range(4), bind=True)
    assert results == {seed: [2, 0, 1] for seed in range(4)}


def test_a_reply_frees_the_tensor_of_the_request():
    def body(rank):
        request, reply = on_device(3), on_device(0)
        if rank:
            dist.recv(reply, 0)
            return dist.send(reply * 2, 0)
        dist.isend(request, 1)
        dist.recv(reply, 1)
        return request.add_(reply).item()

    assert on_ranks(body) == [9, None]


def test_a_collective_covers_an_earlier_receive_only_with_device_id():
    def body(rank):
        tensor = on_device(rank + 5)
        (dist.irecv if rank else dist.isend)(tensor, 1 - rank)
        dist.all_reduce(on_device(0))
        return tensor.item()

    assert on_ranks(body, bind=True) == [5, 5]
    with pytest.raises(fakeaccel.StreamRaceError, match="recv"):
        on_ranks(body)


def test_a_send_behind_a_receive_that_needs_a_later_send_is_a_deadlock():
    def body(rank):
        if rank == 0:
            done = dist.irecv(on_device(0), 1)
        for _ in range(2):
            (dist.recv if rank else dist.send)(on_device(0), 1 - rank)
        return dist.send(on_device(0), 0) if rank else done.wait()

    with pytest.raises(fakeaccel.DeadlockError, match=r"rank 0 +waits in recv from rank 1, transfer 1"):
        on_ranks(body)


def batch(*transfers):
    (work,) = dist.batch_isend_irecv([dist.P2POp(*each) for each in transfers])
    return work


def test_a_batch_is_one_work():
    def body(rank):
        tensor = on_device(0)
        batch((dist.irecv, tensor, (rank - 1) % 3), (dist.isend, on_device(rank), (rank + 1) % 3)).wait()
        return tensor.item()

    assert on_ranks(body, 3, seed=range(3)) == {seed: [2, 0, 1] for seed in range(3)}


def test_the_transfers_of_one_batch_race_with_each_other():
    def body(rank):
        tensor = on_device(rank)
        batch((dist.isend, tensor, 1 - rank), (dist.irecv, tensor, 1 - rank)).wait()

    with pytest.raises(fakeaccel.StreamRaceError, match="recv"):
        on_ranks(body)


@pytest.mark.parametrize("seed", range(4))
def test_batches_follow_each_other_without_waits(seed):
    def body(rank):
        tensor = on_device(7 if rank == 0 else 0)
        works = [batch((dist.irecv, tensor, rank - 1))] if rank else []
        works += [batch((dist.isend, tensor, rank + 1))] if rank < 2 else []
        works[-1].wait()
        return tensor.item()

    assert on_ranks(body, 3, seed=seed) == [7] * 3


@pytest.mark.parametrize("seed", range(4))
def test_a_wait_for_a_batch_covers_what_the_group_began_before(seed):
    def body(rank):
        dist.all_reduce(total := on_device(rank + 1), async_op=True)
        if rank == 2:
            return batch((dist.isend, on_device(5), 0)).wait()
        first = on_device(0)
        if rank == 0:
            batch((dist.irecv, first, 2))
        batch((dist.isend if rank else dist.irecv, on_device(0), 1 - rank)).wait()
        return (total + first).item()

    assert on_ranks(body, 3, seed=seed) == [11, 6, True]


@pytest.mark.parametrize("async_op", [False, True])
def test_a_collective_follows_a_batch(async_op):
    def body(rank):
        sent, received = on_device(rank + 1), on_device(0)
        batch((dist.isend, sent, 1 - rank), (dist.irecv, received, 1 - rank))
        if work := dist.all_reduce(sent, async_op=async_op):
            work.wait()
        return (sent + received).item()

    assert on_ranks(body) == [5, 4]


def test_a_receive_in_a_batch_holds_up_the_collective_behind_it():
    def body(rank):
        if rank == 0:
            batch((dist.irecv, on_device(0), 1))
        dist.all_reduce(on_device(1))
        dist.barrier()
        if rank == 1:
            batch((dist.isend, on_device(1), 0)).wait()

    with pytest.raises(fakeaccel.DeadlockError, match=r"rank 0 +waits in recv from rank 1"):
        on_ranks(body)
