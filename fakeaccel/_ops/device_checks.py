"""The ops whose CUDA kernel torch calls without first comparing the devices of their tensors."""

from __future__ import annotations

import functools
import importlib.resources

from torch._ops import OpOverload

_DECLARATIONS = "packaged/ATen/native/native_functions.yaml"


def is_unchecked(op: OpOverload) -> bool:
    return op.name().removeprefix("aten::") in _unchecked()


@functools.cache
def _unchecked() -> frozenset[str]:
    """Read as text, which takes milliseconds. A YAML parser would take seconds."""
    text = importlib.resources.files("torchgen").joinpath(_DECLARATIONS).read_text(encoding="utf-8")
    entries = text.split("\n- func: ")[1:]
    return frozenset(entry.partition("(")[0] for entry in entries if "\n  device_check: NoCheck" in entry)
