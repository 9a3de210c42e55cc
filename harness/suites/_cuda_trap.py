"""Making a machine look as if it also had CUDA, to record which code calls it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from unittest import mock

import torch

_DEVICE_CALLS = ("synchronize", "current_stream", "default_stream", "stream", "set_stream", "set_device")
_DEVICE_CLASSES = ("Stream", "Event", "device")


class _Trap:
    """One for the process, held for as long as any rank needs it, since ranks may be threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._patches = contextlib.ExitStack()
        self._calls: set[str] = set()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[set[str]]:
        """Yields the names of the `torch.cuda` functions that have been called."""
        with self._lock:
            if not self._holders:
                self._set()
            self._holders += 1
        try:
            yield self._calls
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._patches.close()

    def _set(self) -> None:
        self._calls = calls = set()
        # Or a CUDA build without a GPU would go on to use one as its accelerator, from C++.
        available = torch.accelerator.is_available()
        self._patches.enter_context(mock.patch.object(torch.accelerator, "is_available", lambda: available))
        self._patches.enter_context(mock.patch.object(torch.cuda, "is_available", lambda: True))
        for name in (*_DEVICE_CALLS, *_DEVICE_CLASSES):
            # It records and does not raise, which in a callback could leave the other ranks waiting.
            def record(*args: object, name: str = name, **kwargs: object) -> mock.MagicMock:
                calls.add(f"torch.cuda.{name}")
                return mock.MagicMock()

            self._patches.enter_context(mock.patch.object(torch.cuda, name, record))


cuda_trapped = _Trap()
