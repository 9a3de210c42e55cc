"""torch's tools, where they have a path of their own for CUDA."""

from __future__ import annotations

import functools
from typing import Any

import torch

from fakeaccel._collectives import future_order
from fakeaccel._module import streams
from fakeaccel._registry import Changes, patch


@patch("torch.autograd.profiler", "Profiling CUDA needs CUPTI, real events or NVTX.", only="CUDA")
def cuda_profiler(module: Any, change: Changes) -> None:
    """Kernels run inside their ops, so the host's record is the whole of it."""
    original = module.profile.__init__

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **options: Any) -> None:
        if options.pop("use_cuda", False) or options.get("use_device") == "cuda":
            options |= {"use_device": None, "use_cpu": True}
        original(self, *args, **options)

    change.replace(module.profile, "__init__", __init__)
    change.replace(module.emit_nvtx, "__enter__", lambda self: self)
    change.replace(module.emit_nvtx, "__exit__", lambda self, *exc_info: False)


@patch("torch.multiprocessing.reductions", "A CUDA tensor is sent by the driver's IPC handle.", only="CUDA")
def cuda_tensor_sharing(module: Any, change: Changes) -> None:
    """It is sent as a CPU tensor is: as a storage, and how it lies over that."""
    original = module.reduce_tensor

    @functools.wraps(original)
    def reduce_tensor(tensor: torch.Tensor) -> Any:
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        if not (tensor.is_cuda and is_dense) or (tensor.requires_grad and not tensor.is_leaf):
            return original(tensor)
        torch.utils.hooks.warn_if_has_hooks(tensor)
        metadata = tensor.storage_offset(), tensor.size(), tensor.stride(), tensor.requires_grad
        return module.rebuild_tensor, (type(tensor), tensor._typed_storage(), metadata)

    change.replace(module, "reduce_tensor", reduce_tensor)
    pickler = module.reduction.ForkingPickler
    for kind in [kind for kind, reducer in pickler._extra_reducers.items() if reducer is original]:
        pickler.register(kind, reduce_tensor)
    change.claim(pickler, "_extra_reducers")


@patch("torch.futures", "A future with devices takes streams from a pool that the guard lacks.", only="CUDA")
def cuda_futures(module: Any, change: Changes) -> None:
    """C++ is not told of the devices. The value's tensors carry the order, as for the futures of a group."""
    original, complete = module.Future.__init__, module.Future.set_result

    @functools.wraps(original)
    def __init__(self: Any, *, devices: Any = None) -> None:
        original(self)
        self._has_devices = bool(devices)

    @functools.wraps(complete)
    def set_result(self: Any, result: object) -> None:
        if getattr(self, "_has_devices", False):
            future_order.stamp_as_current(result)
        complete(self, result)

    change.replace(module.Future, "__init__", __init__)
    change.replace(module.Future, "set_result", set_result)


@patch("logging", "Told that it has CUDA, a CPU build warns on every run that it lacks Triton.", only="CUDA")
def cuda_without_triton(module: Any, change: Changes) -> None:
    logger = module.getLogger("torch.utils.flop_counter")
    logger.addFilter(lambda record: "triton not found" not in str(record.msg))
    change.note(f"a filter on the logger {logger.name}")
    change.claim(module.Logger.manager, "loggerDict")


@patch("torch._dynamo", "dynamo may have noted `torch.cuda`'s classes before they were ours.", only="CUDA")
def cuda_dynamo_interface(module: Any, change: Changes) -> None:
    from torch._dynamo.device_interface import CudaInterface

    change.replace(CudaInterface, "Stream", streams.Stream)
    change.replace(CudaInterface, "Event", streams.Event)
    for name in ("exchange_device", "maybe_exchange_device"):
        change.replace(CudaInterface, name, staticmethod(getattr(torch.cuda, f"_{name}")))
    for name in ("device_count", "current_stream", "set_stream", "synchronize"):
        change.replace(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
