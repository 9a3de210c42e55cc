import copy
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import fakeaccel
from fakeaccel import StreamRaceError

VALUES = [0.0, 1.0, 2.0, 3.0]


@pytest.fixture
def source(device):
    return torch.arange(4.0, device=device)


@pytest.fixture
def pinned():
    return torch.zeros(4).pin_memory()


def in_inference_mode(host):
    with torch.inference_mode():
        return host.to(torch.float64)


READS = {
    "op": lambda host: host + 1,
    "second operand": lambda host: torch.ones(4).mul_(host),
    "list": lambda host: torch.stack([host, host]),
    "view": lambda host: host.view(2, 2).T[0].sum(),
    "data": lambda host: host.data.clone(),
    "unpacked": lambda host: [float(each) for each in host],
    "item": lambda host: host[1].item(),
    "bool": lambda host: bool(host[1]),
    "tolist": lambda host: host.tolist(),
    "print": str,
    "format": lambda host: f"{host[1]:.1f}",
    "cast": lambda host: host.int(),
    "functional": nn.functional.relu,
    "copy": lambda host: torch.empty(4).copy_(host),
    "deepcopy": copy.deepcopy,
    "pickle": pickle.dumps,
    "save": lambda host: torch.save({"weight": host}, io.BytesIO()),
    "scalar operand": lambda host: torch.ones(2, device="hpu") * host[1],
    "inference mode": in_inference_mode,
}
WRITES = {
    "fill": lambda host: host.fill_(7),
    "item": lambda host: host.__setitem__(1, 7),
    "view": lambda host: host[2:].add_(7),
    "copy": lambda host: host.copy_(torch.ones(4)),
    "out": lambda host: torch.ones(4, out=host),
    "foreach": lambda host: torch._foreach_add_([host], 7),
}
BLIND = {
    "shape": lambda host: (host.shape, len(host), host.dtype, host.is_pinned(), host.data_ptr(), hash(host)),
    "views": lambda host: (
        host[1:],
        host.detach(),
        host.reshape(2, 2),
        host.cpu(),
        host.float(),
        host.split(2),
    ),
    "likes": lambda host: (torch.zeros_like(host), host.new_ones(2), host.pin_memory()),
    "numpy": lambda host: (host.numpy(), np.asarray(host)),
}


def cases(table):
    return pytest.mark.parametrize("access", table.values(), ids=table)


@cases(READS | {f"write {name}": access for name, access in WRITES.items()})
def test_a_download_is_off_limits_until_the_sync(source, access):
    host = source.to("cpu", non_blocking=True)
    with pytest.raises(StreamRaceError):
        access(host)
    torch.hpu.synchronize()
    assert type(host) is torch.Tensor
    assert host.tolist() == VALUES
    access(host)


@cases(BLIND)
def test_a_download_can_be_handled_without_being_read(source, access):
    host = source.to("cpu", non_blocking=True)
    access(host)
    torch.hpu.synchronize()
    assert host.tolist() == VALUES


@cases(WRITES)
def test_an_upload_forbids_writes_until_the_sync(device, pinned, access):
    uploaded = pinned.to(device, non_blocking=True)
    with pytest.raises(StreamRaceError):
        access(pinned)
    assert uploaded.tolist() == [0] * 4
    access(pinned)


@cases(READS)
def test_an_upload_allows_reads(device, access):
    host = torch.tensor(VALUES).pin_memory()
    uploaded = host.to(device, non_blocking=True)
    access(host)
    assert uploaded.tolist() == VALUES


def test_a_guarded_tensor_looks_like_any_other(device):
    host = torch.tensor(VALUES).pin_memory()
    host.to(device, non_blocking=True)
    assert repr(host) == "tensor([0., 1., 2., 3.])"
    assert (
        type(pickle.loads(pickle.dumps(host))) is type(host + 1) is type(copy.deepcopy(host)) is torch.Tensor
    )


def test_a_guarded_tensor_works_inside_a_slice(device):
    bounds = torch.tensor([1, 3]).pin_memory()
    bounds.to(device, non_blocking=True)
    assert torch.arange(4)[bounds[0] : bounds[1]].tolist() == [1, 2]


def test_another_subclass_keeps_its_own_torch_function(device, pinned):
    class Marked(torch.Tensor):
        pass

    pinned.to(device, non_blocking=True)
    assert type(pinned + torch.ones(4).as_subclass(Marked)) is Marked


def test_a_guarded_tensor_mixes_with_tensors_that_have_no_plain_storage(device):
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.Tensor._make_wrapper_subclass(cls, (4,))

    host = torch.tensor(VALUES).pin_memory()
    host.to(device, non_blocking=True)
    assert type(host + torch.Tensor._make_wrapper_subclass(Wrapper, (4,))) is Wrapper
    assert torch.vmap(lambda row: row * host)(torch.ones(1, 4)).tolist() == [VALUES]
    assert torch.func.grad(lambda x: (x * host).sum())(torch.ones(4)).tolist() == VALUES
    assert host.to_sparse().values().tolist() == VALUES[1:]
    assert torch.nested.as_nested_tensor(host.view(2, 2)).neg()[1].tolist() == [-2, -3]


def test_a_parameter_is_guarded_and_stays_a_parameter(device, pinned):
    parameter = nn.Parameter(pinned)
    parameter.to(device, non_blocking=True)
    with torch.no_grad(), pytest.raises(StreamRaceError):
        parameter.add_(1)
    torch.hpu.synchronize()
    assert type(parameter) is nn.Parameter


def test_message_has_both_lines(source, message):
    scores = source.to("cpu", non_blocking=True)
    with pytest.raises(StreamRaceError) as caught:
        scores.sum()
    assert_expected_inline(
        message(caught),
        """\
`sum` on the host reads pinned memory that a non_blocking copy on stream 0 of hpu:0 may still be writing.
  write: test_transfers.py:L  scores = source.to("cpu", non_blocking=True)
  read:  test_transfers.py:L  scores.sum()
Wait for the copy first, with torch.hpu.synchronize() or an event's synchronize().""",
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128, torch.int64, torch.bfloat16], ids=str)
def test_an_older_view_sees_poison_until_the_sync(source, dtype):
    host = torch.zeros(4, dtype=dtype).pin_memory()
    older = host[:]
    host.copy_(source, non_blocking=True)
    assert not (older == torch.tensor(VALUES)).any()
    torch.hpu.synchronize()
    assert older.tolist() == VALUES


def test_numpy_sees_poison_until_the_sync(source):
    array = source.to("cpu", non_blocking=True).numpy()
    assert np.isnan(array).all()
    torch.hpu.synchronize()
    assert array.tolist() == VALUES


def test_a_constructor_that_bypasses_the_guard_sees_poison(source):
    host = source.to("cpu", non_blocking=True)
    assert torch.as_tensor(host, dtype=torch.float64).isnan().all()


def test_a_write_through_numpy_is_found_at_the_sync(device, pinned, message):
    array = pinned.numpy()
    pinned.to(device, non_blocking=True)
    array[0] = 1
    with pytest.raises(StreamRaceError) as caught:
        torch.hpu.synchronize()
    assert_expected_inline(
        message(caught),
        """\
between these lines, the host wrote pinned memory that a non_blocking copy on stream 0 of hpu:0 may still be reading.
  read:  test_transfers.py:L  pinned.to(device, non_blocking=True)
  found: test_transfers.py:L  torch.hpu.synchronize()
Wait for the copy first, with torch.hpu.synchronize() or an event's synchronize().""",
    )
    torch.hpu.synchronize()  # it is reported once


def test_a_write_through_numpy_is_found_at_the_next_upload(device, pinned):
    array = pinned.numpy()
    torch.from_numpy(array).to(device, non_blocking=True)
    array[0] = 1
    with pytest.raises(StreamRaceError):
        torch.from_numpy(array).to(device, non_blocking=True)


def test_the_base_of_a_slice_is_guarded_only_where_it_is_pending(source, pinned):
    pinned[:2].copy_(source[2:], non_blocking=True)
    pinned[2:] = 5
    with pytest.raises(StreamRaceError):
        pinned.sum()
    torch.hpu.synchronize()
    assert pinned.tolist() == [2, 3, 5, 5]


def test_double_buffering_in_one_pinned_tensor_runs_clean(device):
    halves = torch.zeros(2, 4).pin_memory()
    events, uploads = [torch.hpu.Event(), torch.hpu.Event()], []
    for step in range(6):
        events[step % 2].synchronize()
        uploads.append(halves[step % 2].fill_(step).to(device, non_blocking=True))
        events[step % 2].record()
    assert [each[0].item() for each in uploads] == list(range(6))


def test_an_event_lands_only_the_copies_before_it(source):
    first = source.to("cpu", non_blocking=True)
    event = torch.hpu.current_stream().record_event()
    second = source.to("cpu", non_blocking=True)
    event.synchronize()
    assert first.tolist() == VALUES
    with pytest.raises(StreamRaceError):
        second.tolist()


def test_a_stream_that_waits_is_not_the_host_waiting(source, main, side):
    side.wait_stream(main)
    with side:
        host = source.to("cpu", non_blocking=True)
    main.synchronize()
    main.wait_stream(side)
    with pytest.raises(StreamRaceError):
        host.tolist()
    main.synchronize()
    assert host.tolist() == VALUES


def test_a_round_trip_on_one_stream_needs_no_sync(source, pinned, device):
    for _ in range(3):
        pinned.copy_(source + 1, non_blocking=True)
        event = torch.hpu.current_stream().record_event()
        source = pinned.to(device, non_blocking=True)
    event.synchronize()
    assert pinned.tolist() == [3, 4, 5, 6]
    assert source.tolist() == [3, 4, 5, 6]


def test_a_blocking_upload_follows_the_download(source, device):
    assert source.to("cpu", non_blocking=True).to(device).tolist() == VALUES


def test_a_round_trip_over_two_streams_needs_a_wait(source, pinned, device, main, side):
    pinned.copy_(source, non_blocking=True)
    with side:
        with pytest.raises(StreamRaceError):
            pinned.to(device, non_blocking=True)
        side.wait_stream(main)
        assert pinned.to(device, non_blocking=True).tolist() == VALUES


def test_pageable_memory_is_never_pending(source, device):
    host = torch.zeros(4)
    uploaded = host.to(device, non_blocking=True)
    host.add_(1)
    assert host.copy_(source, non_blocking=True).tolist() == VALUES
    assert uploaded.tolist() == [0] * 4


def test_a_module_moved_without_blocking_is_right_after_the_sync(device):
    model = nn.Linear(2, 2)
    weight = model.weight.detach().clone()
    model.to(device).to("cpu", non_blocking=True)
    torch.hpu.synchronize()
    assert torch.equal(model.weight, weight)
    assert type(model.weight) is nn.Parameter


def test_activations_offloaded_to_pinned_memory_give_the_right_gradient(source):
    source.requires_grad_()
    with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type="hpu"):
        loss = (source * source).sum()
    loss.backward()
    assert source.grad.tolist() == [0, 2, 4, 6]


def test_a_gradient_scaler_serves_parameters_on_the_host(device):
    weight = torch.ones(2, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=0.5), torch.amp.GradScaler(device)
    scaler.scale(weight.to(device).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert weight.tolist() == [0.5, 0.5]


def test_a_pending_copy_keeps_no_memory_alive(device):
    host = torch.zeros(4).pin_memory()
    storage = weakref.ref(host.untyped_storage())
    host.to(device, non_blocking=True)
    del host
    assert storage() is None


def test_a_storage_that_moved_is_left_alone(device, pinned):
    pinned.to(device, non_blocking=True)
    pinned.share_memory_()
    torch.hpu.synchronize()
    assert pinned.tolist() == [0] * 4


def test_switched_off_a_download_is_there_at_once(source):
    before = source.to("cpu", non_blocking=True)
    with fakeaccel.configure(races=False):
        assert source.to("cpu", non_blocking=True).tolist() == before.tolist() == VALUES
