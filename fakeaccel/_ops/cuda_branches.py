"""Kernels for the branches that torch's own composites take for CUDA alone."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from fakeaccel._machine.tensors import cpu_kernel
from fakeaccel._ops import copies, library
from fakeaccel._ops.fallback import device_kernel

_ASK_FOR_CUDNN = tuple(
    f"_use_{maker}_ctc_loss{overload}" for maker in ("cudnn", "miopen") for overload in ("", ".Tensor")
)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """torch's `copy_` asks a backend's `_copy_from` only for devices that it has no kernel for itself."""
    if target._is_zerotensor():
        raise RuntimeError(
            "ZeroTensors are immutable. Please materialize the tensor using `.clone()`, if you want a "
            "mutable zero tensor."
        )
    if isinstance(source, Tensor) and source._is_zerotensor():  # or else it is a Python number
        return target.zero_()
    return target if target is source else copies.copy_from(source, target, non_blocking)


def _softmax(kernel: Any, values: Tensor, dim: int, half_to_float: bool) -> Any:
    return kernel(values.float() if half_to_float else values, dim, False)


def _softmax_backward(kernel: Any, gradient: Tensor, output: Tensor, dim: int, dtype: Any) -> Any:
    return kernel(gradient, output, dim, gradient.dtype).to(dtype)


def _on_host(op: OpOverload, function: Any) -> None:
    device_kernel(op, functools.partial(function, cpu_kernel(op)))


def register() -> None:
    library.register("copy_", _copy)
    for name in ("_softmax", "_log_softmax"):
        _on_host(library.find_op(name), _softmax)
        _on_host(library.find_op(f"{name}_backward_data"), _softmax_backward)
    for name in (
        "ldexp.Tensor",
        "ldexp_",
        "ldexp.out",
    ):  # for an integer exponent, they go to a kernel's stub
        device_kernel(name)
    for name in filter(library.exists, _ASK_FOR_CUDNN):
        library.register(name, lambda *args: False)
