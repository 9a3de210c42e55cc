"""How long a call keeps its tensors, after `collective` and `pointToPoint` in ProcessGroupNCCL.cpp."""

import pytest
import torch
import torch.distributed as dist

import fakeaccel
from tests.fakeaccel.jobs import on_device, on_ranks

KIB = 1024


def kibibyte():
    return torch.ones(256, device="hpu")


def gather(source):
    return dist.all_gather_into_tensor(torch.empty(512, device="hpu"), source, async_op=True)


def coalesced_broadcast(source):
    with dist._coalescing_manager(device=source.device, async_ops=True) as manager:
        dist.broadcast(source, 0, async_op=True)
    return manager


def test_an_input_is_held_until_the_wait_and_an_output_while_the_work_lives():
    def body(rank):
        work = gather(kibibyte())
        figures = [torch.hpu.memory_allocated()]
        work.wait()
        figures.append(torch.hpu.memory_allocated())
        del work
        return [*figures, torch.hpu.memory_allocated()]

    assert on_ranks(body) == [[3 * KIB, 2 * KIB, 0]] * 2


def test_calls_that_nobody_waits_for_are_held_until_the_next_or_the_groups_end():
    def body(rank):
        for _ in range(200):
            dist.all_reduce(kibibyte(), async_op=True)
        held = torch.hpu.memory_allocated()
        dist.destroy_process_group()
        return held, torch.hpu.memory_allocated(), kibibyte().sum().item()

    def main(rank):
        dist.init_process_group("hccl")
        return body(rank)

    assert fakeaccel.spawn(main) == [(KIB, 0, 256)] * 2


def test_a_call_that_a_later_wait_covers_lets_go_of_its_input_at_the_next():
    def body(rank):
        works = [gather(kibibyte()) for _ in range(3)]
        works[-1].wait()
        held = torch.hpu.memory_allocated()
        dist.barrier()
        return held, torch.hpu.memory_allocated()

    assert on_ranks(body) == [(8 * KIB, 6 * KIB)] * 2


@pytest.mark.parametrize("start", [gather, coalesced_broadcast])
def test_reusing_memory_that_was_resized_away_before_the_wait_is_a_race(start):
    def body(rank):
        work = start(source := kibibyte())
        source.untyped_storage().resize_(0)
        kibibyte()
        work.wait()

    with pytest.raises(fakeaccel.StreamRaceError, match=r"freed one that `(all_gather|broadcast)"):
        on_ranks(body)


def test_reusing_an_input_after_a_wait_on_another_stream_is_a_race():
    def body(rank):
        work = gather(kibibyte())
        with torch.hpu.Stream():
            work.wait()
        kibibyte()

    with pytest.raises(fakeaccel.StreamRaceError, match="freed one that `all_gather"):
        on_ranks(body)


def test_a_future_on_another_stream_leaves_the_input_safe():
    def body(rank):
        future = gather(kibibyte()).get_future()
        with torch.hpu.Stream():
            total = future.wait()[0].sum().item()
        dist.all_reduce(kibibyte(), async_op=True)
        return total, kibibyte().sum().item()

    assert on_ranks(body) == [(512, 256)] * 2


def test_a_blocking_call_on_a_side_stream_protects_nothing():
    def body(rank):
        tensor, side = kibibyte(), torch.hpu.Stream()
        side.wait_stream(torch.hpu.current_stream())
        with side:
            dist.all_reduce(tensor)
        del tensor
        kibibyte()

    with pytest.raises(fakeaccel.StreamRaceError, match="freed one that `all_reduce"):
        on_ranks(body)


def test_a_transfer_records_its_stream_so_its_tensor_may_go_at_once():
    def body(rank):
        tensor, side = on_device(rank + 1), torch.hpu.Stream()
        if rank:
            dist.recv(tensor, 0)
            return tensor.item()
        side.wait_stream(torch.hpu.current_stream())
        with side:
            dist.isend(tensor.mul_(7), 1)
        del tensor
        return torch.hpu.memory_allocated() + on_device(0).item()

    assert on_ranks(body) == [0, 7]
