"""Copies that go through a temporary on the host, by the rules of aten/src/ATen/native/cuda/Copy.cu."""

import contextlib

import pytest
import torch

import fakeaccel
from fakeaccel import StreamRaceError

VALUES = torch.arange(16.0).view(4, 4)


def on_device(*shape, **options):
    return torch.empty(shape, device="hpu", **options)


DIRECT_UPLOADS = {
    "whole": lambda host: host.to("hpu", non_blocking=True),
    "rows": lambda host: host[1:3].to("hpu", non_blocking=True),
    "transposed": lambda host: host.T.to("hpu", non_blocking=True),
    "one element": lambda host: host[1:2, 1:2].to("hpu", non_blocking=True),
    "converted on the device": lambda host: host.to("hpu", torch.float16, non_blocking=True),
    "to a strided target": lambda host: on_device(4, 8)[:, ::2].copy_(host, non_blocking=True),
    "to another format": lambda host: host.view(1, 4, 2, 2).to(
        "hpu", non_blocking=True, memory_format=torch.channels_last
    ),
}
STAGED_UPLOADS = {
    "columns": lambda host: host[:, :2].to("hpu", non_blocking=True),
    "expanded": lambda host: host[0].expand(2, 4).to("hpu", non_blocking=True),
    "broadcast": lambda host: on_device(2, 4, 4).copy_(host, non_blocking=True),
    "transposed and converted": lambda host: host.T.to("hpu", torch.float16, non_blocking=True),
    "transposed to contiguous": lambda host: on_device(4, 4).copy_(host.T, non_blocking=True),
    "made contiguous": lambda host: host.T.to(
        "hpu", non_blocking=True, memory_format=torch.contiguous_format
    ),
    "blocking, converted": lambda host: host.to("hpu", torch.float16),
    "blocking columns": lambda host: host[:, :2].to("hpu"),
}
UPLOADS = pytest.mark.parametrize("name", [*DIRECT_UPLOADS, *STAGED_UPLOADS])

DIRECT_DOWNLOADS = {
    "rows": lambda host, x: host[:2].copy_(x[:2], non_blocking=True),
    "both transposed": lambda host, x: host.T.copy_(x.T, non_blocking=True),
    "gathered on the device": lambda host, x: host.copy_(x.T, non_blocking=True),
    "broadcast on the device": lambda host, x: host.copy_(x[0], non_blocking=True),
    "converted on the device": lambda host, x: host.copy_(x.half(), non_blocking=True),
    "new, transposed": lambda host, x: x.T.to("cpu", non_blocking=True, copy=True),
    "new, from columns": lambda host, x: x[:, :2].to("cpu", non_blocking=True, copy=True),
}
STAGED_DOWNLOADS = {
    "columns": lambda host, x: host[:, :2].copy_(x[:, 2:], non_blocking=True),
    "transposed target": lambda host, x: host.T.copy_(x, non_blocking=True),
    "new, transposed and converted": lambda host, x: x.T.to("cpu", torch.float16, non_blocking=True),
}


def raises(error, expected):
    return pytest.raises(error) if expected else contextlib.nullcontext()


@UPLOADS
def test_only_a_direct_upload_leaves_its_source_pending(name):
    host = VALUES.pin_memory()
    (DIRECT_UPLOADS | STAGED_UPLOADS)[name](host)
    with raises(StreamRaceError, name in DIRECT_UPLOADS):
        host.zero_()


@UPLOADS
def test_only_a_direct_upload_may_follow_a_pending_download(device, name):
    upload = (DIRECT_UPLOADS | STAGED_UPLOADS)[name]
    expected = upload(VALUES).tolist()
    pending = VALUES.to(device).to("cpu", non_blocking=True)
    with raises(StreamRaceError, name in STAGED_UPLOADS):
        assert upload(pending).tolist() == expected
    torch.hpu.synchronize()
    assert upload(pending).tolist() == expected


@pytest.mark.parametrize("name", [*DIRECT_DOWNLOADS, *STAGED_DOWNLOADS])
def test_the_host_waits_for_a_staged_download_alone(device, name):
    download, x = (DIRECT_DOWNLOADS | STAGED_DOWNLOADS)[name], VALUES.to(device)
    with fakeaccel.trace() as record:
        result = download(torch.zeros(4, 4).pin_memory(), x)
    assert record.count("sync") == (name in STAGED_DOWNLOADS)
    with raises(StreamRaceError, name in DIRECT_DOWNLOADS):
        result.sum()
    torch.hpu.synchronize()
    assert result.tolist() == download(torch.zeros(4, 4), VALUES).tolist()


def test_a_staged_upload_waits_only_if_it_is_blocking(device):
    columns = VALUES.pin_memory()[:, :2]
    with fakeaccel.forbid_sync():
        columns.to(device, non_blocking=True)
        with pytest.raises(fakeaccel.HostSyncError):
            columns.to(device)


def test_a_staged_download_leaves_the_gaps_to_an_earlier_one(device):
    host, x = torch.zeros(4, 4).pin_memory(), VALUES.to(device)
    host.copy_(x, non_blocking=True)
    host[:, 1].copy_(x[0], non_blocking=True)
    assert host.tolist() == VALUES.index_copy(1, torch.tensor([1]), VALUES[:1].T).tolist()
