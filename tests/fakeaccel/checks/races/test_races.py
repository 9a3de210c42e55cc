import copy
import threading

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fakeaccel
from fakeaccel import StreamRaceError

READS = {
    "kernel": lambda x: x + 1,
    "view": lambda x: x.t()[1].sum(),
    "other dtype": lambda x: x.view(torch.uint8)[0, 3].clone(),
    "detached": lambda x: x.detach().data.clone(),
    "list argument": lambda x: torch.cat([x, x]),
    "foreach": lambda x: torch._foreach_norm([x]),
    "keyword": lambda x: torch.clamp(torch.zeros_like(x), min=x),
    "item": lambda x: x[0, 0].item(),
    "download": lambda x: x.cpu(),
    "other device": lambda x: x.to("hpu:1"),
    "cast": lambda x: x.half(),
    "print": repr,
    "deepcopy": copy.deepcopy,
    "index": lambda x: x[torch.arange(2, device=x.device)],
}
WRITES = {
    "in place": lambda x: x.mul_(2),
    "out": lambda x: torch.ones(4, 4, out=x),
    "element": lambda x: x[0].fill_(3),
    "foreach": lambda x: torch._foreach_zero_([x]),
    "upload": lambda x: x.copy_(torch.ones(4, 4), non_blocking=True),
    "random": lambda x: x.normal_(),
    "index": lambda x: x.index_fill_(0, torch.arange(2, device=x.device), 1),
    "running statistics": lambda x: nn.functional.batch_norm(x.new_ones(2, 4), x[0], x[1], training=True),
}
BLIND = {
    "shape": lambda x: (x.shape, x.stride(), x.is_contiguous(), x.data_ptr(), x.is_same_size(x)),
    "views": lambda x: (
        x.view(-1),
        x.t(),
        x[1:],
        x.unbind(),
        x.expand(2, 4, 4),
        x.contiguous(),
        x.to(x.device),
    ),
    "likes": lambda x: (torch.zeros_like(x), torch.empty_like(x), torch.rand_like(x), torch.full_like(x, 2)),
    "news": lambda x: (x.new_zeros(2), x.new_full((2,), 1), x.new_empty(2), x.new_ones(2).resize_as_(x)),
    "empty slice": lambda x: x[:0].add_(1),
    "parameter": nn.Parameter,
}


def cases(table):
    return pytest.mark.parametrize("access", table.values(), ids=table)


@cases(READS | {f"write {name}": access for name, access in WRITES.items()})
def test_access_races_with_a_write_until_it_waits(ready, main, side, access):
    x = ready(4, 4)
    with side:
        x.add_(1)
    with pytest.raises(StreamRaceError):
        access(x)
    main.wait_stream(side)
    access(x)


@cases(WRITES)
@pytest.mark.parametrize("reader", ["the allocating stream", "another stream"])
def test_write_races_with_a_read_until_it_waits(ready, main, side, access, reader):
    x = ready(4, 4)
    first, second = (main, side) if reader == "the allocating stream" else (side, main)
    with first:
        x.sum()
    with second:
        with pytest.raises(StreamRaceError):
            access(x)
        second.wait_stream(first)
        access(x)


@cases(READS)
def test_reads_do_not_race(ready, side, access):
    x = ready(4, 4)
    with side:
        total = x.sum()
    access(x)
    side.synchronize()
    assert total.item() == 16


@cases(BLIND)
def test_touching_no_values_does_not_race(ready, side, access):
    x = ready(4, 4)
    with side:
        x.add_(1)
    access(x)
    side.synchronize()
    assert x.sum().item() == 32


def test_message_has_both_lines(ready, side, message):
    weights = ready(4)
    with side:
        weights.mul_(2)
    with pytest.raises(StreamRaceError) as caught:
        weights.sum()
    assert_expected_inline(
        message(caught),
        """\
`sum` on stream 0 of hpu:0 reads a tensor that `mul_` on stream N may still be writing.
  write: test_races.py:L  weights.mul_(2)
  read:  test_races.py:L  weights.sum()
Order them, before the second line: torch.hpu.current_stream().wait_stream(the_other_stream)""",
    )


MAKERS = {
    "kernel": lambda x: x * 2,
    "factory": lambda x: torch.arange(4, device=x.device),
    "second result": lambda x: x.sort()[1],
    "upload": lambda x: torch.ones(4).to(x.device, non_blocking=True),
    "grown out": lambda x: torch.add(x, x, out=x.new_empty(0)),
    "resized": lambda x: x.resize_(8),
}


@cases(MAKERS)
def test_a_side_stream_must_wait_for_whatever_made_its_input(ready, side, access):
    x = access(ready(4))
    with side, pytest.raises(StreamRaceError, match="on stream 0 may still be writing"):
        x.sum()


def test_a_race_does_not_spill_into_the_code_that_follows(ready, device, side):
    x, y = ready(4), ready(4)
    with side:
        x.add_(y)
    with pytest.raises(StreamRaceError):
        x.sum()
    del x, y
    assert torch.ones(2, device=device).tolist() == [1, 1]


def by_event(main, side):
    main.wait_event(side.record_event())


def by_generic_event(main, side):
    event = torch.Event("hpu")
    event.record(side)
    event.wait(main)


def by_a_third_stream(main, side):
    third = torch.hpu.Stream()
    third.wait_stream(side)
    main.wait_stream(third)


def by_syncing_a_stream_that_waited(main, side):
    third = torch.hpu.Stream()
    third.wait_stream(side)
    third.synchronize()


def by_item(main, side):
    with side:
        torch.ones((), device="hpu").item()


def by_nonzero(main, side):
    with side:
        torch.ones(1, device="hpu").nonzero()


def by_another_thread(main, side):
    thread = threading.Thread(target=side.synchronize)
    thread.start()
    thread.join()


ORDERS = {
    "stream sync": lambda main, side: side.synchronize(),
    "device sync": lambda main, side: torch.hpu.synchronize(),
    "accelerator sync": lambda main, side: torch.accelerator.synchronize(),
    "event sync": lambda main, side: side.record_event().synchronize(),
    "stream query": lambda main, side: side.query(),
    "event query": lambda main, side: side.record_event().query(),
    **{name: function for name, function in globals().items() if name.startswith("by_")},
}
NON_ORDERS = {
    "wait the wrong way": lambda main, side: side.wait_stream(main),
    "sync of the wrong stream": lambda main, side: main.synchronize(),
    "sync of the wrong device": lambda main, side: torch.hpu.synchronize(1),
    "item on the wrong stream": lambda main, side: torch.ones((), device="hpu").item(),
    "event never recorded": lambda main, side: main.wait_event(torch.hpu.Event()),
    "event of the wrong stream": lambda main, side: main.wait_event(main.record_event()),
    "event that nobody waits for": lambda main, side: side.record_event(),
    "another stream waits": lambda main, side: torch.hpu.Stream().wait_stream(side),
}


@cases(ORDERS)
def test_every_way_to_order_two_streams_counts(ready, main, side, access):
    x = ready(4)
    with side:
        x.add_(1)
    access(main, side)
    assert x.tolist() == [2] * 4


@cases(NON_ORDERS)
def test_what_only_looks_like_order_does_not(ready, main, side, access):
    x = ready(4)
    with side:
        x.add_(1)
    access(main, side)
    with pytest.raises(StreamRaceError):
        x.tolist()


def test_a_wait_covers_only_the_work_before_it(ready, main, side):
    early, late = ready(4), ready(4)
    with side:
        early.add_(1)
        event = side.record_event()
        late.add_(1)
    main.wait_event(event)
    early.sum()
    with pytest.raises(StreamRaceError):
        late.sum()


def test_record_stream_orders_nothing(device, main, side):
    with side:
        x = torch.ones(4, device=device)
    x.record_stream(main)
    with pytest.raises(StreamRaceError):
        x.sum()


def test_a_writer_must_wait_for_every_reader(ready, main):
    x = ready(4)
    readers = [torch.hpu.Stream() for _ in range(3)]
    for reader in readers:
        with reader:
            x.sum()
    for reader in reversed(readers):
        with pytest.raises(StreamRaceError):
            x.zero_()
        main.wait_stream(reader)
    x.zero_()


SLICE = st.builds(slice, st.integers(0, 3), st.integers(0, 6), st.integers(1, 3))
VIEW = st.tuples(st.booleans(), SLICE, SLICE)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(VIEW, VIEW)
def test_views_race_exactly_when_they_share_an_element(first, second):
    def view(tensor, how):
        return (tensor.t() if how[0] else tensor)[how[1:]]

    torch.hpu.synchronize()
    counts, x = torch.zeros(6, 5), torch.empty(6, 5, device="hpu")
    for how in (first, second):
        view(counts, how).add_(1)
    with torch.hpu.Stream():
        view(x, first).fill_(1)
    try:
        view(x, second).fill_(2)
    except StreamRaceError:
        assert counts.max() == 2
    else:
        assert counts.max() < 2


INDEXED = {
    "index_put": lambda x, rows: x.index_put_((rows,), x.new_ones(())),
    "index_add": lambda x, rows: x.index_add_(0, rows, x.new_ones(len(rows), 2)),
    "index_copy": lambda x, rows: x.index_copy_(0, rows, x.new_ones(len(rows), 2)),
    "scatter": lambda x, rows: x.scatter_(0, rows[:, None], 1.0),
    "put": lambda x, rows: x.put_(rows * 2, x.new_ones(len(rows))),
    "index": lambda x, rows: x[rows],
    "embedding": lambda x, rows: nn.functional.embedding(rows, x),
    "gather": lambda x, rows: x.gather(0, rows[:, None]),
}


@cases(INDEXED)
def test_indexed_ops_race_only_on_the_rows_that_they_select(ready, device, side, access):
    x, (even, odd) = ready(4, 2), torch.tensor([[0, 2], [1, 3]], device=device)
    access(x, even)
    with side:
        x[1].zero_()
        x.index_fill_(0, odd, 5)
        with pytest.raises(StreamRaceError):
            x.index_fill_(0, even[1:], 5)
        with pytest.raises(StreamRaceError):
            x[2].zero_()


def test_a_bad_index_gets_its_own_error(ready, device, side):
    x, rows = ready(4), torch.tensor([9], device=device)
    with side:
        x.zero_()
    with pytest.raises(IndexError):
        x[rows]


def test_switched_off_it_lets_a_race_through(ready, side):
    x = ready(4)
    with fakeaccel.configure(races=False):
        with side:
            x.add_(1)
        assert x.sum().item() == 8


def test_history_stays_small_over_many_steps(ready, main):
    x = ready(4)
    for _ in range(50):
        with (stream := torch.hpu.Stream()):
            stream.wait_stream(main)
            x.add_(1)
        main.wait_stream(stream)
    history = x.untyped_storage().allocation.history
    assert len(history.reads) + len(history.writes) == 1
    assert x.tolist() == [51] * 4


def test_training_on_a_side_stream_runs_clean(device, main, side):
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.0))
    reference = copy.deepcopy(model)
    model.to(device)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, reference)]
    for _ in range(3):
        side.wait_stream(main)
        with side:
            model(torch.arange(4, device=device)).pow(3).sum().backward()
        main.wait_stream(side)
        reference(torch.arange(4)).pow(3).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model[1].weight.cpu(), reference[1].weight)


def test_branches_on_two_streams_share_one_backward(device, main):
    weight = torch.ones(4, device=device, requires_grad=True)
    streams = [torch.hpu.Stream(), torch.hpu.Stream()]
    for _ in range(3):
        hidden, outputs = weight * 2, []
        for stream in streams:
            stream.wait_stream(main)
            with stream:
                outputs.append((hidden * hidden).sum())
        for stream in streams:
            main.wait_stream(stream)
        (outputs[0] + outputs[1]).backward()
    assert weight.grad.tolist() == [48] * 4


def test_gradients_of_a_backward_on_a_side_stream_need_a_wait(device, main, side):
    weight = torch.ones(4, device=device, requires_grad=True)
    side.wait_stream(main)
    with side:
        (weight * 2).sum().backward()
    with pytest.raises(StreamRaceError):
        weight.grad.sum()
