"""What Triton's interpreter computes wrongly, or not at all.

numpy has no bfloat16 or float8, so the interpreter holds their bits in integers, and then computes with
those integers. Its conversions also cut off where a GPU rounds to the nearest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fakeaccel._machine.memory import Array
from fakeaccel._patches.cuda.refusals import COMPILED, refusal

_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_DTYPES = _NARROW | {"fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}
_SAME_IN_TORCH = """
    abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor
    fmod hypot isinf isnan lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin sinh sqrt tan tanh
    trunc
"""
_LIBDEVICE = {name: name for name in _SAME_IN_TORCH.split()} | {
    **{f"fast_{name}f": name for name in ("cos", "exp", "log", "log10", "log2", "pow", "sin", "tan", "tanh")},
    **dict.fromkeys(("fast_dividef", "div_rn"), "div"),
    **dict.fromkeys(("rint", "nearbyint"), "round"),
    "sqrt_rn": "sqrt",
}


def _convert(bits: Array, source: torch.dtype, target: torch.dtype) -> Array:
    """The bits of `target` for the values that `bits` have as `source`."""
    values = torch.from_numpy(np.array(bits).reshape(-1).view(np.uint8)).view(source)
    if target.itemsize == 1:  # Triton converts with PTX's `satfinite`
        values = values.float().clamp(torch.finfo(target).min, torch.finfo(target).max)
    return values.to(target).view(torch.uint8).numpy().view(f"u{target.itemsize}").reshape(np.shape(bits))


def mend(interpreter: Any, replace: Callable[[object, str, object], None]) -> None:
    builder, tl, Handle = interpreter.interpreter_builder, interpreter.tl, interpreter.TensorHandle
    original_convert, original_atomic = interpreter._convert_float, builder.create_atomic_rmw

    def convert(bits: Array, source: Any, target: Any, rounding: Any) -> Any:
        if rounding == interpreter._ir.ROUNDING_MODE.RTZ or not {source.name, target.name} <= _DTYPES.keys():
            return original_convert(bits, source, target, rounding)
        return _convert(bits, _DTYPES[source.name], _DTYPES[target.name])

    def is_narrow(value: Any) -> bool:
        return isinstance(value, Handle) and value.dtype.scalar.name in _NARROW

    def widen(value: Any) -> Any:
        if not is_narrow(value):
            return value
        return Handle(convert(value.data, value.dtype.scalar, tl.float32, None).view(np.float32), tl.float32)

    def narrow(value: Any, dtype: Any) -> Any:
        if value.data.dtype.kind != "f":  # a comparison
            return value
        return Handle(convert(value.data.astype(np.float32), tl.float32, dtype, None), dtype)

    def in_float32(method: Callable[..., Any], *args: Any) -> Any:
        if not (operands := list(filter(is_narrow, args))):
            return method(*args)
        return narrow(method(*map(widen, args)), operands[0].dtype.scalar)

    def reduction(method: Callable[..., Any]) -> Callable[..., Any]:
        def apply(self: Any, operand: Any) -> Any:
            if not is_narrow(operand.handle):
                return method(self, operand)
            result = method(self, self.to_tensor(widen(operand.handle).data, tl.float32))
            parts = [
                self.to_tensor(narrow(each.handle, operand.dtype).data.reshape(each.shape), operand.dtype)
                for each in (result if isinstance(result, list) else [result])
            ]
            return parts if isinstance(result, list) else parts[0]

        return apply

    def atomic(operation: Any, pointers: Any, values: Any, mask: Any, *args: Any) -> Any:
        if not is_narrow(values):
            return original_atomic(operation, pointers, values, mask, *args)
        # Only addition takes bfloat16. Lanes may share an address, so they go one by one.
        before = np.zeros_like(values.data)
        for lane in map(tuple, np.argwhere(mask.data)):
            pointer, value, on = (
                Handle(each.data[lane][None], each.dtype) for each in (pointers, values, mask)
            )
            old = builder.create_masked_load(pointer, on, None, *[None] * _options(builder, "load", 3))
            new = builder.create_fadd(old, value)
            builder.create_masked_store(pointer, new, on, *[None] * _options(builder, "store", 3))
            before[lane] = old.data[0]
        return Handle(before, values.dtype.scalar)

    replace(interpreter, "_convert_float", convert)
    for name in ("binary_op", "unary_op", "ternary_op", "create_fma"):
        replace(builder, name, functools.partial(in_float32, getattr(builder, name)))
    replace(builder, "get_bf16", lambda value: narrow(builder.get_fp32(value), tl.bfloat16))  # 3.7 has none
    dot = builder.create_dot
    replace(builder, "create_dot", lambda *args: dot(*map(widen, args)))
    replace(builder, "create_atomic_rmw", atomic)
    for owner, name in (("ReduceOps", "sum"), ("ScanOps", "cumsum"), ("ScanOps", "cumprod")):
        holder = getattr(interpreter, owner)
        replace(holder, name, reduction(getattr(holder, name)))


def _options(builder: Any, access: str, given: int) -> int:
    """How many hints for the cache follow the operands. Triton's releases differ."""
    count: int = getattr(type(builder), f"create_masked_{access}").__code__.co_argcount
    return count - 1 - given


def libdevice(interpreter: Any, name: str, args: tuple[Any, ...]) -> Any:
    """A function of NVIDIA's math library, which the interpreter lacks, computed by torch."""
    if name not in _LIBDEVICE:
        refusal(f"`libdevice.{name}` in a Triton kernel", COMPILED)()
    tl = interpreter.tl
    operands = [interpreter.interpreter_semantic.to_tensor(each) for each in args]
    if any(each.dtype.is_floating() and each.dtype.primitive_bitwidth < 32 for each in operands):
        raise ValueError(
            f"libdevice.{name} takes no float of fewer than 32 bits: convert to tl.float32 first"
        )
    values = getattr(torch, _LIBDEVICE[name])(
        *(torch.from_numpy(each.handle.data.copy()) for each in operands)
    )
    dtype = tl.int1 if values.dtype is torch.bool else operands[0].dtype
    data = values.numpy().astype(interpreter._get_np_dtype(dtype))
    is_block = any(each.type.is_block() for each in operands)
    return tl.tensor(
        interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)) if is_block else dtype
    )
