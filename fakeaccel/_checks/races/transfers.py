"""Races on pinned host memory, between the host and the non-blocking copies that it has not waited for.

Three nets catch them. The tensors that a copy was given are guarded, so an op on one raises at its
line. The target of a download holds poison, which shows in a read by any other route. A snapshot
shows, at the next copy or sync, a write by any other route.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence

import torch

from fakeaccel._checks.exemptions import Exemption, is_exempt
from fakeaccel._checks.races import wording
from fakeaccel._checks.races.guards import Guard
from fakeaccel._checks.races.pinned_buffers import Buffer, Transfer, poison_and_snapshot, restore_values
from fakeaccel._checks.races.spans import Span, span_of
from fakeaccel._machine.activity import Activity, CopyMode
from fakeaccel._machine.memory import Region
from fakeaccel._machine.state import channels, machine
from fakeaccel._machine.streams import Mark, Timeline
from fakeaccel._machine.tensors import geometry_of


class _Buffers(weakref.WeakKeyDictionary[torch.UntypedStorage, Buffer]):
    """The pinned storages that have copies pending."""


def _buffers() -> _Buffers:
    return machine.parts[_Buffers]


_lock = threading.RLock()


def _place(storage: torch.UntypedStorage) -> tuple[int, int]:
    return storage.data_ptr(), storage.nbytes()


def _owner(tensor: torch.Tensor) -> torch.UntypedStorage:
    """The storage that owns the bytes of `tensor`, which may have come back from numpy with another."""
    storage = tensor.untyped_storage()
    if storage.resizable() or storage in _buffers():
        return storage
    address = storage.data_ptr()
    return next(
        (each for each in list(machine.pinned) if 0 <= address - each.data_ptr() < each.nbytes()), storage
    )


def _buffer_of(tensor: torch.Tensor) -> Buffer | None:
    if not (_buffers() and tensor.is_cpu and torch._C._has_storage(tensor)):
        return None
    if tensor.layout is not torch.strided or tensor.is_nested:
        return None
    storage = _owner(tensor)
    buffer = _buffers().get(storage)
    if buffer is not None and buffer.place != _place(storage):
        _drop(storage)  # it was resized or shared, and the bytes that we knew are gone
        return None
    return buffer


def _live_buffers() -> list[tuple[torch.UntypedStorage, Buffer]]:
    """Each with its storage, which keeps the bytes valid for as long as the caller holds it."""
    for storage, buffer in list(_buffers().items()):
        if buffer.place != _place(storage):
            _drop(storage)
    return list(_buffers().items())


def _drop(storage: torch.UntypedStorage) -> None:
    if buffer := _buffers().pop(storage, None):
        for tensor in list(buffer.guarded.values()):
            _guard.remove(tensor)


def _span(tensor: torch.Tensor) -> Span:
    return span_of(geometry_of(tensor), tensor.untyped_storage().data_ptr())


def _host_side(reads: Sequence[Region], writes: Sequence[Region]) -> torch.Tensor | None:
    return next((region.host for region in (*reads, *writes) if region.allocation is None), None)


def _before_copy(activity: Activity[CopyMode], reads: Sequence[Region], writes: Sequence[Region]) -> None:
    if not _buffers() or (host := _host_side(reads, writes)) is None:
        return
    with _lock, torch._C.DisableTorchFunction():
        if (buffer := _buffer_of(host)) is None:
            return
        span, writing = _span(host), activity.name == "d2h"
        for each in buffer.overlapping(span):
            earlier = each.activity
            if (writing or each.writes) and not activity.stream.follows(earlier.stream, earlier.tick):
                verb = wording.noun(writing)
                raise each.race(f"{wording.name_of(activity)} on {activity.stream} {verb}s", verb)
        group = buffer.transitively_overlapping([span])
        for each in group:
            each.check_untouched()
        restore_values(group)  # the stream orders this copy after them, so it sees the real values


def _after_copy(activity: Activity[CopyMode], reads: Sequence[Region], writes: Sequence[Region]) -> None:
    pending = activity.detail is CopyMode.ON_THE_STREAM
    if not (pending or _buffers()) or (host := _host_side(reads, writes)) is None:
        return
    with _lock, torch._C.DisableTorchFunction():
        buffer = _buffer_of(host)
        if pending and host.numel() and not (activity.name == "d2h" and is_exempt(Exemption.DOWNLOADS)):
            if buffer is None:
                storage = _owner(host)
                buffer = _buffers()[storage] = Buffer(_place(storage))
            buffer.add(Transfer(activity, _span(host), host.dtype))
            _watch(host)
            if host._base is not None:
                _watch(host._base)
        elif buffer is not None:
            poison_and_snapshot(buffer.transitively_overlapping([_span(host)]))


def _before_sync(activity: Activity[Mark], reads: Sequence[Region], writes: Sequence[Region]) -> None:
    if _buffers():
        with _lock:
            for _storage, buffer in _live_buffers():
                for each in buffer.transfers:
                    if each.activity.tick <= activity.detail.get(each.activity.stream, 0):
                        each.check_untouched()


def _drop_complete(streams: Sequence[Timeline] = (), everything: bool = False) -> None:
    if _buffers():
        with _lock:
            for storage, buffer in _live_buffers():
                buffer.drop_complete(everything)
                if not buffer.transfers:
                    _drop(storage)


def _watch(tensor: torch.Tensor) -> None:
    if (buffer := _buffer_of(tensor)) is not None:
        buffer.guarded[id(tensor)] = tensor
        _guard.add(tensor)


def _check_host_access(tensor: torch.Tensor, op: str, writes: bool) -> None:
    if (buffer := _buffer_of(tensor)) is not None:
        for each in buffer.overlapping(_span(tensor)):
            if writes or each.writes:
                raise each.race(f"`{op}` on the host {wording.noun(writes)}s", wording.noun(writes))


_guard = Guard(check=_check_host_access, watch=_watch)


def switch(on: bool) -> None:
    if on == (_drop_complete in channels.on_finish):
        return
    if on:
        channels.copy.attach(before=_before_copy, after=_after_copy)
        channels.sync.attach(before=_before_sync)
        channels.poll.attach(before=_before_sync)
        channels.on_finish.append(_drop_complete)
    else:
        for channel in (channels.copy, channels.sync, channels.poll):
            channel.detach(_before_copy, _after_copy, _before_sync)
        channels.on_finish.remove(_drop_complete)
        _drop_complete(everything=True)
