"""Correct programs of any length, in which a step should cost the same however many there are.

Each sets itself up for `n` steps, and returns the function that takes step `i`.
"""

import torch

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def ready(*shape):
    tensor = torch.ones(shape, device="hpu")
    torch.hpu.synchronize()
    return tensor


def on_a_new_stream(work, *, fork=True):
    """Run `work` on a stream of its own, which the current one then waits for."""
    main, side = torch.hpu.current_stream(), torch.hpu.Stream()
    if fork:
        side.wait_stream(main)
    with side:
        result = work()
    main.wait_stream(side)
    return result


def on_two_streams(work):
    streams = [torch.hpu.Stream(), torch.hpu.Stream()]
    torch.hpu.synchronize()

    def step(i):
        with streams[i % 2]:
            work(i)

    return step


@program
def a_new_stream_for_each_step(n):
    x = ready(4)
    return lambda i: on_a_new_stream(lambda: x.add_(1))


@program
def independent_streams_and_live_events(n):
    weight, events = ready(4), []

    def step(i):
        batch = on_a_new_stream(weight.clone, fork=False)
        batch.record_stream(torch.hpu.current_stream())
        weight.record_stream(torch.hpu.Stream())
        events.append((batch.sum(), torch.hpu.current_stream().record_event()))

    return step


@program
def new_streams_that_fill_a_table_which_is_read_whole(n):
    table = ready(n, 1)
    return lambda i: (on_a_new_stream(table[i].zero_), table.sum())


@program
def independent_streams_that_fill_a_table(n):
    table = ready(n, 4)
    return lambda i: on_a_new_stream(table[i].zero_, fork=False)


@program
def two_streams_that_wait_for_every_new_one(n):
    x, (early, late) = ready(4), (torch.hpu.Stream(), torch.hpu.Stream())

    def step(i):
        with torch.hpu.Stream() as side:
            x.sum()
            early.wait_stream(side)
            x.sum()
        late.wait_stream(side)
        late.wait_stream(early)

    return step


@program
def device_syncs_among_many_live_streams(n):
    x, streams = ready(4), [torch.hpu.Stream() for _ in range(n)]

    def step(i):
        with streams[i]:
            x.add_(1)
        torch.hpu.synchronize()

    return step


@program
def frees_that_their_streams_never_reuse(n):
    weight = ready(4)
    return lambda i: on_a_new_stream(weight.clone, fork=False).sum()


@program
def backward_with_a_new_stream_for_each_step(n):
    weight = ready(4).requires_grad_()
    return lambda i: on_a_new_stream(lambda: (weight * 2).sum().backward())


@program
def columns_on_two_streams(n):
    x = ready(4, n)
    return on_two_streams(lambda i: x[:, i].add_(1))


@program
def rows_on_two_streams(n):
    x = ready(n, 3)
    return on_two_streams(lambda i: x[i].add_(1))


@program
def tiles_on_two_streams(n):
    x = ready(2, 2 * (n // 10 + 1), 30)
    return on_two_streams(lambda i: x[:, i // 10 * 2 :, i % 10 * 3 :][:, :2, :3].add_(1))


@program
def one_row_index_ops_on_two_streams(n):
    table, row, rows = ready(n, 1024), ready(1, 1024), torch.arange(n, device="hpu")
    return on_two_streams(lambda i: table.index_copy_(0, rows[i : i + 1], row))


@program
def long_index_ops_on_two_streams(n):
    table, rows = ready(16 * n, 4), torch.arange(16 * n, device="hpu")
    return on_two_streams(lambda i: table.index_fill_(0, rows[i::n], 0))


@program
def uploads_of_overlapping_pinned_windows(n):
    tokens = torch.ones(n + 512).pin_memory()
    return lambda i: tokens[i : i + 512].to("hpu", non_blocking=True)


@program
def round_trips_through_overlapping_pinned_windows(n):
    x, host = ready(512), torch.ones(n + 512).pin_memory()
    return lambda i: host[i : i + 512].copy_(x, non_blocking=True).to("hpu", non_blocking=True)


@program
def downloads_into_shuffled_rows(n):
    x, host = ready(4), torch.ones(n, 4).pin_memory()
    return lambda i: host[i * 7 % n].copy_(x, non_blocking=True)


@program
def one_pinned_tensor_uploaded_by_many_streams(n):
    host = torch.ones(4).pin_memory()
    return lambda i: on_a_new_stream(lambda: host.to("hpu", non_blocking=True), fork=False)


@program
def many_downloads_awaited_one_by_one(n):
    x, pending = ready(4), []
    for _ in range(n):
        with torch.hpu.Stream() as side:
            pending.append((x.to("cpu", non_blocking=True), side.record_event()))
    return lambda i: (pending[i][1].synchronize(), pending[i][0].sum())


@program
def arrays_among_many_pinned_tensors(n):
    arrays = [torch.ones(4).pin_memory().numpy() for _ in range(n)]
    return lambda i: torch.from_numpy(arrays[i]).to("hpu", non_blocking=True)


@program
def many_live_dlpack_tensors(n):
    tensors = []
    return lambda i: tensors.append(torch.from_dlpack(torch.ones(4, device="hpu")).add_(1))
