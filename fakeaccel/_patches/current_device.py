"""The functions whose C++ asks the guard for the current device."""

from __future__ import annotations

from typing import Any

import torch

from fakeaccel._bridge.builtins import replace
from fakeaccel._identity import identity
from fakeaccel._machine.state import local
from fakeaccel._ops import sparse
from fakeaccel._registry import Changes, patch

_FUNCTIONS = ("tensor", "as_tensor", "asarray", *sparse.CONSTRUCTORS)
_HAS_DEVICE = (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)


def _with_index(value: Any) -> Any:
    name = identity.name
    if (type(value) is str and value == name) or (
        type(value) is torch.device and value == torch.device(name)
    ):
        return torch.device(name, local.index)
    return value


@patch(
    "torch",
    "C++ resolves a device without an index by asking the guard, and a Python guard always says 0.",
    only="PrivateUse1",
)
def current_device(module: Any, change: Changes) -> None:
    def wrap(original: Any) -> Any:
        def convert(*args: Any, **kwargs: Any) -> Any:
            if local.index:
                args = args[:1] + tuple(_with_index(each) for each in args[1:])
                kwargs = {key: _with_index(value) for key, value in kwargs.items()}
            return original(*args, **kwargs)

        return convert

    def wrap_constructor(original: Any) -> Any:
        def construct(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction():
                device = self.device
            takes_device = original.__name__ != "new" or not (args and isinstance(args[0], _HAS_DEVICE))
            if identity.is_ours(device) and takes_device and kwargs.get("device") is None:
                kwargs["device"] = device
            return original(self, *args, **kwargs)

        return wrap(construct)

    def wrap_cast(original: Any) -> Any:
        def cast(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            name, wanted = identity.name, args[0] if args else kwargs.get("dtype")
            named = isinstance(wanted, str) and wanted.startswith(f"torch.{name}.")
            moved = self.to(name) if named and local.index and self.device.type != name else self
            return original(moved, *args, **kwargs)

        return cast

    replace(change, (), ("type",), wrap_cast)
    replace(change, _FUNCTIONS, ("to",), wrap)
    replace(change, (), ("new", "new_tensor"), wrap_constructor)
