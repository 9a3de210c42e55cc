"""Races on pinned host memory, between the host and the non-blocking copies that it has not waited for.

Three nets catch them. The tensors that a copy was given are guarded, so an op on one raises at its
line. The target of a download holds poison, which shows in a read by any other route. A snapshot
shows, at the next copy or sync, a write by any other route.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence

import torch

from fakeaccel._checks.exemptions import DOWNLOADS, is_exempt
from fakeaccel._checks.races import ordering, reuse, wording
from fakeaccel._checks.races.guards import Guard
from fakeaccel._checks.races.pinned_buffers import Buffer, Transfer, transfers_up_to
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
    owner = machine.pinned.owner_of(storage)
    return storage if owner is None else owner


def _buffer_of(tensor: torch.Tensor) -> Buffer | None:
    if not (_buffers() and tensor.is_cpu and torch._C._has_storage(tensor)):
        return None
    if tensor.layout is not torch.strided or tensor.is_nested:
        return None
    return _buffer_at(_owner(tensor))


def _buffer_at(storage: torch.UntypedStorage) -> Buffer | None:
    buffer = _buffers().get(storage)
    if buffer is not None and buffer.place != _place(storage):
        _drop(storage)  # it was resized or shared, and the bytes that we knew are gone
        return None
    return buffer


def _still_pending(transfers: Iterable[Transfer]) -> Iterator[tuple[torch.UntypedStorage, Buffer, Transfer]]:
    """Each with its storage, which keeps the bytes valid for as long as the caller holds it."""
    for each in transfers:
        if (
            (storage := each.storage()) is not None
            and (buffer := _buffer_at(storage))
            and each in buffer.transfers
        ):
            yield storage, buffer, each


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
    while race := _prepare_copy(activity, host):
        reuse.report_race(race)
        if activity.detail is CopyMode.STAGED:
            ordering.host_waits(race.earlier)
        else:
            ordering.stream_waits(activity.stream, race.earlier)


def _prepare_copy(activity: Activity[CopyMode], host: torch.Tensor) -> wording.Race | None:
    with _lock, torch._C.DisableTorchFunction():
        if (buffer := _buffer_of(host)) is None:
            return None
        span, writing = _span(host), activity.name == "d2h"
        downloads = buffer.downloads(span)
        if downloads and activity.detail is CopyMode.STAGED:
            culprit = "to gather or convert it for a copy to the device, the host reads"
            return downloads[0].race(culprit, "read")
        uploads = buffer.uploads(span) if writing else buffer.recent_uploads(span)
        for each in downloads + uploads if writing else downloads:
            if not _follows(activity, each):
                verb = wording.noun(writing)
                return each.race(f"{wording.name_of(activity)} on {activity.stream} {verb}s", verb)
        _supersede(buffer, activity, span, downloads + uploads)
    return None


def _follows(activity: Activity[CopyMode], earlier: Transfer) -> bool:
    return activity.stream.follows(earlier.activity.stream, earlier.activity.tick)


def _supersede(buffer: Buffer, activity: Activity[CopyMode], span: Span, earlier: list[Transfer]) -> None:
    """Show a copy the real values in `span`, and forget there the transfers that it will stand for."""
    for each in earlier:
        buffer.check_untouched(each.within(span))
    uploading = activity.name == "h2d"
    for each in earlier:
        if each.writes and uploading:
            buffer.isolate(each, span).reveal()
        elif _follows(activity, each) and (not uploading or activity.detail is CopyMode.ON_THE_STREAM):
            buffer.remove(buffer.isolate(each, span))


def _after_copy(activity: Activity[CopyMode], reads: Sequence[Region], writes: Sequence[Region]) -> None:
    pending = activity.detail is CopyMode.ON_THE_STREAM
    if not (pending or _buffers()) or (host := _host_side(reads, writes)) is None:
        return
    with _lock, torch._C.DisableTorchFunction():
        buffer = _buffer_of(host)
        exempt = pending and activity.name == "d2h" and is_exempt(DOWNLOADS)
        # Another thread may have waited for the copy already.
        if pending and host.numel() and not exempt and activity.tick > activity.stream.finished:
            storage = _owner(host)
            if buffer is None:
                buffer = _buffers()[storage] = Buffer(_place(storage))
            buffer.add(Transfer(activity, storage, _span(host), host.dtype))
            _watch(host)
            if host._base is not None:
                _watch(host._base)
        if buffer is not None:
            for each in buffer.downloads(_span(host)):
                each.hide()
            if not buffer.transfers:
                _drop(_owner(host))


def _before_sync(activity: Activity[Mark], reads: Sequence[Region], writes: Sequence[Region]) -> None:
    if _buffers():
        with _lock:
            for stream, tick in activity.detail.items():
                for _storage, buffer, each in _still_pending(transfers_up_to(stream, tick)):
                    buffer.check_untouched(each)


def _drop_complete(streams: Sequence[Timeline]) -> None:
    with _lock:
        for stream in streams if _buffers() else ():
            _remove(transfers_up_to(stream, stream.finished, remove=True))


def _remove(transfers: Iterable[Transfer]) -> None:
    for storage, buffer, each in _still_pending(transfers):
        buffer.remove(each)
        if not buffer.transfers:
            _drop(storage)


def _watch(tensor: torch.Tensor) -> None:
    with _lock:
        if (buffer := _buffer_of(tensor)) is not None:
            buffer.guarded[id(tensor)] = tensor
            _guard.add(tensor)


def _check_host_access(tensor: torch.Tensor, op: str, writes: bool) -> None:
    while race := _race_with_host(tensor, op, writes):
        reuse.report_race(race)
        ordering.host_waits(race.earlier)


def _race_with_host(tensor: torch.Tensor, op: str, writes: bool) -> wording.Race | None:
    with _lock:
        if (buffer := _buffer_of(tensor)) is not None:
            span = _span(tensor)
            for each in buffer.downloads(span) + (buffer.uploads(span) if writes else []):
                return each.race(f"`{op}` on the host {wording.noun(writes)}s", wording.noun(writes))
    return None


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
        with _lock:
            _remove([each for buffer in list(_buffers().values()) for each in buffer.transfers])
