"""Finding a storage by an address inside it."""

from __future__ import annotations

import bisect
import operator
import threading
import weakref

import torch

_Entry = tuple[int, weakref.ref[torch.UntypedStorage]]

_start = operator.itemgetter(0)


class AddressBook:
    """Storages in the order of their addresses. It keeps none alive, and forgets one whose bytes move."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._live_at_sweep = 0
        self._lock = threading.RLock()

    def add(self, storage: torch.UntypedStorage) -> None:
        if not storage.nbytes():
            return
        with self._lock:
            if len(self._entries) > 2 * self._live_at_sweep:
                self._entries = [each for each in self._entries if _storage_of(each) is not None]
                self._live_at_sweep = len(self._entries)
            bisect.insort(self._entries, (storage.data_ptr(), weakref.ref(storage)), key=_start)

    def find(self, address: int) -> torch.UntypedStorage | None:
        with self._lock:
            for position in reversed(range(bisect.bisect_right(self._entries, address, key=_start))):
                if (storage := _storage_of(self._entries[position])) is not None:
                    return storage if address < storage.data_ptr() + storage.nbytes() else None
                del self._entries[position]
        return None


def _storage_of(entry: _Entry) -> torch.UntypedStorage | None:
    start, reference = entry
    storage = reference()
    return storage if storage is not None and storage.data_ptr() == start else None


class PinnedMemory:
    """The storages of the host that are pinned."""

    def __init__(self) -> None:
        self._addresses: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._book = AddressBook()

    def __bool__(self) -> bool:
        return bool(self._addresses)

    def add(self, storage: torch.UntypedStorage) -> None:
        self._addresses[storage] = storage.data_ptr()
        self._book.add(storage)

    def owner_of(self, storage: torch.UntypedStorage) -> torch.UntypedStorage | None:
        """The pinned storage that holds the bytes of `storage`, which may have come back from numpy."""
        if (address := self._addresses.get(storage)) is None:
            return None if storage.resizable() else self._book.find(storage.data_ptr())
        if address != storage.data_ptr():  # it was resized
            self.add(storage)
        return storage
