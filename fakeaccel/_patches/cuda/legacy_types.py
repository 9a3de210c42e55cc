"""`torch.cuda.FloatTensor` and its kin."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from fakeaccel._registry import Changes, patch


class _LegacyType(type):
    """C++ goes by the name of such a class, as in `tensor.type(torch.cuda.FloatTensor)`."""

    original: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return torch.empty(0, dtype=cls.dtype, device="cuda").new(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.original)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.original, name)

    def __repr__(cls) -> str:
        return repr(cls.original)


@patch("torch.cuda", "A CPU build refuses to make a `torch.cuda.FloatTensor`, by a constant.", only="CUDA")
def cuda_tensor_types(module: Any, change: Changes) -> None:
    if hasattr(torch._C, "_CudaDeviceProperties"):  # a CUDA build's own work
        return
    for name, original in list(vars(module).items()):
        if type(original) is type(torch.FloatTensor):
            members = {"original": original, "__module__": "torch.cuda", "__qualname__": name}
            change.replace(module, name, _LegacyType(f"torch.cuda.{name}", (), members))
    set_type = torch.set_default_tensor_type
    moved = False  # whether the default device is this function's doing

    @functools.wraps(set_type)
    def set_default_tensor_type(kind: Any, /) -> None:
        nonlocal moved
        if isinstance(kind, str) and kind.startswith("torch.cuda."):
            kind = getattr(module, kind.removeprefix("torch.cuda."))
        is_cuda = isinstance(kind, _LegacyType)
        set_type(getattr(torch, kind.__qualname__) if is_cuda else kind)
        if is_cuda or moved:
            torch.set_default_device("cuda" if (moved := is_cuda) else None)

    start_thread = threading.Thread.start

    @functools.wraps(start_thread)
    def start(self: Any) -> None:
        """The default type is the process's, but the default device only a thread's."""
        if moved and torch.get_default_device().type == "cuda":
            self.run = _on_cuda(self.run)
        start_thread(self)

    change.replace(torch, "set_default_tensor_type", set_default_tensor_type)
    change.replace(threading.Thread, "start", start)


def _on_cuda(run: Callable[[], None]) -> Callable[[], None]:
    def run_on_cuda() -> None:
        torch.set_default_device("cuda")
        run()

    return run_on_cuda
