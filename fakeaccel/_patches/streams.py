"""The generic `torch.Stream` and `torch.Event`, which C++ would serve from the device's guard."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fakeaccel._identity import identity
from fakeaccel._machine.state import local
from fakeaccel._module import streams
from fakeaccel._registry import Changes, patch


class _Generic(type):
    """The type of a class that stands in for its C base, and can return an instance of another class."""

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance)) or cls.__subclasscheck__(instance.__class__)

    def __subclasscheck__(cls, subclass: type) -> bool:
        base = vars(cls).get("_stands_for")
        return issubclass(subclass, base) if base else super().__subclasscheck__(subclass)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        make = vars(cls).get("_make")
        return make(*args, **kwargs) if make else super().__call__(*args, **kwargs)


def _stand_in(base: type, make: Callable[..., Any]) -> type:
    namespace = {"__module__": "torch", "__doc__": base.__doc__, "_stands_for": base, "_make": make}
    return _Generic(base.__name__, (base,), namespace)


def _make_stream(*args: Any, **kwargs: Any) -> Any:
    is_new = len(args) < 2 and not {"stream_id", "device_type"} & set(kwargs)
    if is_new and _is_ours(args[0] if args else kwargs.get("device")):
        return streams.Stream(*args, **kwargs)
    plain = torch._C.Stream(*args, **kwargs)
    return streams.Stream._of(local.context.find_stream(plain)) if identity.is_ours(plain.device) else plain


def _is_ours(device: Any) -> bool:
    return device is None or identity.is_ours(torch.device(device))


def _make_event(device: Any = None, **options: bool) -> Any:
    if _is_ours(device):
        return streams.Event(**options)
    return torch._C.Event(device, **options)


@patch("torch", "On a Python device, generic `torch.Stream` and `torch.Event` silently do nothing.")
def generic_streams(module: Any, change: Changes) -> None:
    change.replace(module, "Stream", _stand_in(torch._C.Stream, _make_stream))
    change.replace(module, "Event", _stand_in(torch._C.Event, _make_event))
