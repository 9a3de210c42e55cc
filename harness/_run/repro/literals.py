"""Values and calls as source code."""

from __future__ import annotations

import base64
import enum
import functools
import itertools
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

Namer = Callable[[Any], "str | None"]  # gives the source for a value that is a variable

_MAX_SPELT = 400  # elements; a larger tensor is packed
_MODULES = (
    *("torch", "torch.nn.functional", "torch.linalg", "torch.special", "torch.fft", "torch.nn.init"),
    *("torch.masked", "torch.sparse", "torch.autograd", "torch._C._nn", "torch._VF", "torch.signal.windows"),
)


class Inexpressible(Exception):
    """No short script can say it."""


def tensor_source(tensor: torch.Tensor) -> str:
    """A contiguous tensor on CPU with exactly these values."""
    if tensor.layout is not torch.strided:
        return f"{tensor_source(tensor.to_dense())}.to_sparse(layout={tensor.layout})"
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    shape, dtype = list(tensor.shape), f"dtype={tensor.dtype}"
    if not tensor.numel():
        return f"torch.empty({shape}, {dtype})"
    flat = tensor.flatten().clone()
    data = flat.view(torch.uint8).numpy().tobytes()
    if tensor.numel() > 4 and data == data[: tensor.itemsize] * tensor.numel():
        return f"torch.full({shape}, {_number(flat[0].item())}, {dtype})"
    if tensor.numel() > _MAX_SPELT:
        packed = f"bytearray(zlib.decompress(base64.b64decode({base64.b64encode(zlib.compress(data))!r})))"
        return f"torch.frombuffer({packed}, {dtype}).view({shape}).clone()"
    values, guards = tensor.tolist(), ""
    if (
        tensor.dim() == 1
        and (count := len(list(next(itertools.groupby(values[::-1]))[1]))) > 8
        and values[-1]
    ):
        values, guards = values[:-count], f" + [{_number(values[-1])}] * {count}"
    return f"torch.tensor({_nested(values, tensor.dtype is torch.float32)}{guards}, {dtype})"


def imports_for(source: str) -> str:
    """What the tensors in `source` need beside torch."""
    lines = ["import base64", "import zlib"] if "zlib.decompress" in source else []
    if names := [name for name in ("inf", "nan") if re.search(rf"(?<![\w.]){name}\b", source)]:
        lines.append(f"from math import {', '.join(names)}")
    return "".join(f"{line}\n" for line in lines) + "\n" * bool(lines)


def source_of(value: Any, name: Namer) -> str:
    if (known := name(value)) is not None:
        return known
    inner = functools.partial(source_of, name=name)
    if isinstance(value, torch.Tensor):
        return tensor_source(value)
    if isinstance(value, list):
        return f"[{', '.join(map(inner, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(inner, value))}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{inner(key)}: {inner(item)}' for key, item in value.items())}}}"
    if isinstance(value, slice):
        return f"slice({inner(value.start)}, {inner(value.stop)}, {inner(value.step)})"
    if isinstance(value, torch.device):
        return repr(str(value))
    if isinstance(value, (np.generic, np.ndarray)):
        return inner(value.tolist())
    if isinstance(value, (float, complex)):
        return _number(value)
    plain = (int, str, range, torch.dtype, torch.layout, torch.memory_format, type(None), type(...))
    if isinstance(value, plain) and not isinstance(value, enum.Enum):
        return repr(value)
    if callable(value) and (path := path_of(value)):
        return path
    raise Inexpressible(f"an argument is a {type(value).__name__}")


def call_source(func: Any, args: Sequence[object], kwargs: Mapping[str, object], name: Namer) -> str:
    words = [source_of(arg, name) for arg in args]
    words += [f"{key}={source_of(value, name)}" for key, value in kwargs.items()]
    short = getattr(func, "__name__", "")
    if short in ("__get__", "__set__"):
        attribute = f"{words[0]}.{func.__self__.__name__}"
        return attribute if short == "__get__" else f"{attribute} = {words[1]}"
    if path := path_of(func):
        return f"{path}({', '.join(words)})"
    for method in (short, f"__{short}__"):
        if args and isinstance(args[0], torch.Tensor) and hasattr(torch.Tensor, method):
            return f"{words[0]}.{method}({', '.join(words[1:])})"
    raise Inexpressible(f"{func!r} has no name in torch")


def path_of(func: Any) -> str | None:
    """Where a function stands in torch's modules."""
    if isinstance(func, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return f"torch.ops.{func}"
    own = getattr(func, "__name__", "")
    for module in (*_MODULES, getattr(func, "__module__", None) or ""):
        if module.partition(".")[0] == "torch" and not module.startswith("torch.testing"):
            owner = functools.reduce(lambda at, part: getattr(at, part, None), module.split(".")[1:], torch)  # type: ignore[arg-type, return-value]
            for short in (own, own.removeprefix(f"{module.rpartition('.')[2]}_")):  # as in linalg_svd
                if getattr(owner, short, None) is func:
                    return f"{module}.{short}"
    return None


def _nested(values: Any, single: bool) -> str:
    if isinstance(values, list):
        return f"[{', '.join(_nested(each, single) for each in values)}]"
    if single and float(np.float32(float(short := str(np.float32(values))))) == values:
        return short
    return _number(values)


def _number(value: complex) -> str:
    if isinstance(value, complex):
        return f"complex({_number(value.real)}, {_number(value.imag)})"
    return "nan" if isinstance(value, float) and math.isnan(value) else repr(value)
