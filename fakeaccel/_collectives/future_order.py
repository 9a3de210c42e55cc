"""The order that a future carries: whoever takes its value follows the work that made it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from fakeaccel._identity import identity
from fakeaccel._machine.regions import region_of
from fakeaccel._machine.state import channels, local
from fakeaccel._machine.streams import Mark
from fakeaccel._registry import Changes, patch


def _device_tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _device_tensors(each)
    elif isinstance(value, torch._C.Future):
        yield from _device_tensors(_result(value))
    elif type(value) in (torch.Tensor, torch.nn.Parameter):
        tensor: Any = value
        if identity.is_ours(tensor.device) and tensor.layout is torch.strided:
            yield tensor


def _result(future: Any) -> object:
    try:
        return future.value() if future.done() else None
    except Exception:  # whoever asks for the value will hear of it
        return None


def stamp(value: object, mark: Mark) -> None:
    """Note what must complete before the tensors in a future's value are used.

    The note is on their storage, because C++ hands one future out under many Python objects.
    """
    for tensor in _device_tensors(value):
        future_marks.apply(tensor.untyped_storage(), mark)


def stamp_as_current(value: object) -> None:
    """`stamp` each tensor with the work so far of its device's current stream."""
    for tensor in _device_tensors(value):
        stamp(tensor, local.streams[tensor.device.index].mark())


@patch(
    "torch.storage",
    "A future of a Python device holds no events, so its tensors must carry the order of their streams.",
    when="as a future completes",
)
def future_marks(module: Any, change: Changes, storage: torch.UntypedStorage, mark: Mark) -> None:
    storage.ready_after = mark  # type: ignore[attr-defined]
    change.claim(storage, "ready_after")


def follow(value: object) -> Mark:
    """Make the current streams wait for the tensors in a future's value. Returns where they then are."""
    after = Mark()
    for tensor in _device_tensors(value):
        if mark := getattr(tensor.untyped_storage(), "ready_after", None):
            current = local.streams[tensor.device.index]
            current.wait(mark)
            after |= current.mark()
            if (region := region_of(tensor)).allocation and region.allocation.stream is not current:
                channels.record_stream(current, [region])
    return after


def ordered(callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A future's callback that runs after the work behind its value, and passes that order on."""

    def run(future: Any) -> Any:
        followed = follow(future)
        result = callback(future)
        if followed:
            stamp_as_current(result)
        return result

    return run
