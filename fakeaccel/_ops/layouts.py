"""The kernel for ops on sparse and nested tensors, which cross to the CPU piece by piece."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fakeaccel._identity import identity
from fakeaccel._machine.activity import Activity
from fakeaccel._machine.adoption import adopt
from fakeaccel._machine.memory import Region
from fakeaccel._machine.regions import region_of
from fakeaccel._machine.state import index_of, local
from fakeaccel._machine.tensors import alias, view_of
from fakeaccel._ops import layers, library, sparse
from fakeaccel._ops.fallback import Call, Kernel, refuse
from fakeaccel._ops.plan import Slot

_LAYOUTS = ("Sparse", "SparseCsr", "NestedTensor")

# torch's CPU kernels for these only handle the pieces through other ops, so they serve any device.
_DEVICE_BLIND = """
    _indices _values indices values crow_indices col_indices ccol_indices row_indices
    _nnz sparse_dim dense_dim _dimI _dimV is_coalesced _coalesced_ is_same_size is_pinned _pin_memory
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors _sparse_broadcast_to
    empty empty_like ones_like zeros zero_ clone copy_ copy_sparse_to_sparse_ _to_copy
    resize_ resize_as_sparse_ sparse_resize_ sparse_resize_and_clear_
    _nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets
    alias detach view view_as_real view_as_complex permute transpose select narrow
    squeeze unsqueeze unbind chunk split_with_sizes
"""
# Ops that take dense tensors and make one of another layout.
FROM_DENSE = ("_to_sparse", "_embedding_bag_backward", "_nested_from_padded", "_nested_tensor_from_mask")


class _SparseOutput:
    """A copy of a sparse tensor that a kernel may write, and change in size."""

    def __init__(self, tensor: Tensor, host: Tensor) -> None:
        self.tensor, self.host = tensor, host.clone()

    def use_copy(self) -> Tensor:
        return self.host

    def update_written_region(self, activity: Activity[object], writes: list[Region]) -> None:
        writes[:] = [region_of(piece) for piece in _pieces(self.tensor)]

    def write_back(self) -> None:
        sparse.overwrite(self.tensor, self.host)


class LayoutKernel(Kernel):
    __slots__ = ()

    dense = False

    def borrow(self, tensor: Tensor, slot: Slot, call: Call) -> Tensor:
        if _is_dense(tensor):
            return super().borrow(tensor, slot, call)
        regions = [region_of(piece) for piece in _pieces(tensor)]
        (call.writes if slot.written else call.reads).extend(regions)
        host = _assemble(tensor, [region.host for region in regions])
        if slot.written and not tensor.is_nested:
            call.outputs.append(output := _SparseOutput(tensor, host))  # type: ignore[arg-type]
            return output.host
        return host

    def adopt(self, host: Tensor, birth: Activity[object]) -> Tensor:
        if _is_dense(host):
            return adopt(host, birth)
        return _assemble(host, [adopt(piece, birth) for piece in _pieces(host)])

    def new_regions(self, result: Any, birth: Activity[object]) -> list[Region]:
        if isinstance(result, Tensor) and not _is_dense(result):
            result = _pieces(result)
        return super().new_regions(result, birth)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    if not tensor.is_nested:
        return sparse.parts(tensor)
    storage = tensor.untyped_storage()
    over = alias if tensor.is_cpu else view_of
    return (over(storage, (tensor.dtype, (storage.nbytes() // tensor.dtype.itemsize,), (1,), 0)),)


def _assemble(model: Tensor, pieces: list[Tensor]) -> Tensor:
    if not model.is_nested:
        return sparse.assemble(model, pieces)
    structure = (
        model._nested_tensor_size(),
        model._nested_tensor_strides(),
        model._nested_tensor_storage_offsets(),
    )
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return torch._nested_view_from_buffer(pieces[0], *structure)


def _nested_dropout(tensor: Tensor, *args: Any, generator: torch.Generator) -> tuple[Tensor, ...]:
    results = layers.dropout(_pieces(tensor)[0], *args, generator=generator)
    return tuple(_assemble(tensor, [each]) for each in results)


def _reducing_product(matrix: Tensor, other: Tensor, reduce: str) -> Any:
    """CPU's kernel keeps the indices that its backward reads only if an input requires a gradient."""
    return torch.ops.aten._sparse_mm_reduce_impl.default(matrix.requires_grad_(), other, reduce)


def _on_its_device(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call with the device current, as C++ would: that is where torch starts a new sparse tensor."""
    tensor = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
    device = kwargs.get("device") or (None if tensor is None else tensor.device)
    previous = local.index
    if device is not None and identity.is_ours(device):
        local.index = index_of(device)
    try:
        return kernel(*args, **kwargs)
    finally:
        local.index = previous


def _kernel(name: str, layout: str) -> Callable[..., Any]:
    if name.partition(".")[0] in _DEVICE_BLIND.split():
        return functools.partial(_on_its_device, library.kernel_at(name, f"{layout}CPU"))
    if name == "_sparse_mm_reduce_impl":
        return LayoutKernel(name, _reducing_product).run
    if name == "native_dropout":
        return LayoutKernel(name, _nested_dropout, seeded=True).run
    return LayoutKernel(name).run


def register() -> None:
    for layout in _LAYOUTS:
        key = identity.key(layout)
        for name in library.ops_with_kernel(f"{layout}CPU"):
            library.register(name, _kernel(name, layout), key)
        library.register_fallback(refuse, key)
