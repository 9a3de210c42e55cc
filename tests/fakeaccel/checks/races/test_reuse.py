import pytest
import torch
from expecttest import assert_expected_inline

import fakeaccel
from fakeaccel import StreamRaceError


@pytest.fixture
def in_use(device, main, side):
    """A list that holds a tensor of the main stream, which the side stream is reading."""
    holder = [torch.ones(256, device=device)]
    side.wait_stream(main)
    with side:
        holder[0].sum()
    return holder


ALLOCATIONS = {
    "factory": lambda: torch.zeros(256, device="hpu"),
    "smaller": lambda: torch.arange(3, device="hpu"),
    "upload": lambda: torch.ones(256).to("hpu"),
    "empty, then filled": lambda: torch.empty(256, device="hpu").copy_(torch.ones(256)),
}


@pytest.mark.parametrize("allocate", ALLOCATIONS.values(), ids=ALLOCATIONS)
def test_the_next_tensor_races_with_the_freed_one(in_use, allocate):
    in_use.clear()
    with pytest.raises(StreamRaceError, match="record_stream"):
        allocate()
    allocate()  # it is reported once


def test_message_has_all_three_lines(device, main, side, message):
    with side:
        batch = torch.ones(4, device=device)
    main.wait_stream(side)
    batch.sum()
    del batch
    with side, pytest.raises(StreamRaceError) as caught:
        torch.zeros(4, device=device)
    assert_expected_inline(
        message(caught),
        """\
`zero_` on stream N of hpu:0 writes a new tensor, which may have the memory of a freed one that `sum` on stream 0 may still be using.
  use:   test_reuse.py:L  batch.sum()
  free:  test_reuse.py:L  del batch
  write: test_reuse.py:L  torch.zeros(4, device=device)
Call tensor.record_stream() with stream 0 before dropping the tensor, or make stream N wait for that stream.""",
    )


def test_shrinking_a_storage_frees_it(in_use, device):
    in_use[0].untyped_storage().resize_(0)
    with pytest.raises(StreamRaceError):
        torch.zeros(256, device=device)


def test_recording_the_wrong_stream_does_not_help(in_use, device, main):
    in_use.pop().record_stream(main)
    with pytest.raises(StreamRaceError):
        torch.zeros(256, device=device)


def test_a_wait_before_the_use_does_not_help(device, main, side):
    x = torch.ones(4, device=device)
    side.wait_stream(main)
    main.wait_stream(side)
    with side:
        x.sum()
    del x
    with pytest.raises(StreamRaceError):
        torch.zeros(4, device=device)


def record_a_stream_that_waited(holder, main, side):
    third = torch.hpu.Stream()
    third.wait_stream(side)
    holder.pop().record_stream(third)


SAFE = {
    "recorded": lambda holder, main, side: holder.pop().record_stream(side),
    "recorded through a view": lambda holder, main, side: holder.pop()[:1].record_stream(side),
    "recorded on a stream that waited": record_a_stream_that_waited,
    "wait, then free": lambda holder, main, side: (main.wait_stream(side), holder.clear()),
    "free, then wait": lambda holder, main, side: (holder.clear(), main.wait_stream(side)),
    "free, then sync": lambda holder, main, side: (holder.clear(), side.synchronize()),
    "kept alive by a view": lambda holder, main, side: holder.append(holder.pop()[:1]),
}


@pytest.mark.parametrize("free", SAFE.values(), ids=SAFE)
def test_a_safe_free_runs_clean(in_use, device, main, side, free):
    free(in_use, main, side)
    assert torch.ones(256, device=device).sum().item() == 256


def test_only_the_owner_gets_the_memory_back(in_use, device, side):
    in_use.clear()
    with side:
        assert torch.ones(256, device=device).sum().item() == 256
    assert torch.ones(256, device="hpu:1").sum().item() == 256


def test_older_tensors_and_unwritten_ones_are_safe(device, ready, main, side):
    older, x = ready(4), ready(4)
    with side:
        x.sum()
    del x
    older.add_(1)
    newer = torch.empty(4, device=device)
    main.wait_stream(side)
    assert newer.copy_(older).tolist() == [2] * 4


def test_switching_the_check_off_forgets_the_free(in_use, device):
    in_use.clear()
    with fakeaccel.configure(races=False):
        assert torch.ones(2, device=device).tolist() == [1, 1]


def test_a_prefetching_loader_runs_clean(device, main, side):
    loader = torch.utils.data.DataLoader(torch.arange(8.0), batch_size=2, pin_memory=True)
    total = torch.zeros((), device=device)
    for host in loader:
        with side:
            batch = host.to(device, non_blocking=True)
        main.wait_stream(side)
        batch.record_stream(main)
        total += batch.sum()
    assert total.item() == 28
