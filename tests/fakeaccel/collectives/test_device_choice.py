"""Which device a rank gets when it chooses none."""

import pytest
import torch
import torch.distributed as dist

import fakeaccel


def barrier_waits_for(index, *, used=(), current=0, bound=None, **options):
    """Whether a barrier on rank 1 makes a copy from this device safe to read."""

    def main(rank):
        torch.hpu.set_device(current)
        dist.init_process_group("hccl", device_id=bound and torch.device("hpu", bound))
        for each in used:
            dist.all_reduce(torch.ones(1, device=f"hpu:{each}"))
        host = torch.ones(2, device=f"hpu:{index}").to("cpu", non_blocking=True) if rank else None
        if work := dist.barrier(**options):
            work.wait()
        return rank and host.sum().item()

    try:
        return fakeaccel.spawn(main) == [0, 2]
    except fakeaccel.StreamRaceError:
        return False


# The order of ProcessGroupNCCL::barrier and guessDeviceId.
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize(
    ("index", "options"),
    [
        (4, {"device_ids": [4], "used": [2]}),
        (3, {"bound": 3}),
        (2, {"used": [5, 2]}),
        (1, {"current": 6}),
    ],
    ids=["device_ids", "device_id", "used", "rank"],
)
def test_the_device_of_a_barrier(index, options, async_op):
    assert barrier_waits_for(index, async_op=async_op, **options)
    assert not barrier_waits_for(options.get("current", 0), async_op=async_op, **options)


def test_a_mesh_selects_the_device_of_the_local_rank():
    def main(rank):
        dist.init_process_group("hccl")
        torch.manual_seed(0)
        dist.barrier()
        dist.init_device_mesh("hpu", (10,))
        return torch.ones(1, device="hpu").device.index

    assert fakeaccel.spawn(main, nprocs=10) == [*range(8), 0, 1]


def test_a_mesh_keeps_a_device_that_the_rank_has_chosen():
    def main(rank):
        if rank == 1:
            torch.hpu.set_device(0)
        dist.init_device_mesh("hpu", (3,))
        return torch.hpu.current_device()

    assert fakeaccel.spawn(main, nprocs=3) == [0, 0, 2]


def test_a_tensor_after_a_barrier_starts_the_device():
    def main(rank):
        dist.init_process_group("hccl")
        dist.barrier(async_op=True).wait()
        before = torch.hpu.is_initialized()
        torch.ones(1, device="hpu")
        return before, torch.hpu.is_initialized()

    assert fakeaccel.spawn(main) == [(False, True)] * 2
