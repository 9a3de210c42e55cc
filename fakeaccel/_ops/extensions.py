"""The ops that C++ has registered outside aten, such as torchvision's, whose CUDA kernels cannot run."""

from __future__ import annotations

import functools
import re
import warnings
from typing import Any, NoReturn

import torch

from fakeaccel._bridge.dynamo import hide_from_dynamo
from fakeaccel._bridge.sites import describe, user_site
from fakeaccel._errors import UnsupportedError
from fakeaccel._findings.reporting import fatal
from fakeaccel._identity import identity
from fakeaccel._ops import library
from fakeaccel._ops.fallback import Kernel

# A line of `_dispatch_dump` for a kernel in force. One in Python has a Python file, or none.
_COMPILED = re.compile(r"^(\w+)(?:\[alias\])?: registered at (.*\.(?:c|cc|cpp|cxx|cu|cuh|h|hpp)):\d+", re.M)
_TORCHS_OWN = re.compile(r"/aten/src/|/torch/csrc/(?!stable)")
_COMPOSITES = ("CompositeExplicitAutograd", "CompositeImplicitAutograd")
_LEFT_ALONE = re.compile(r"aten::|c10d::(?!check_for_nan)")  # aten is covered, and c10d only calls a group


def _has(name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def _compiled_kernels(name: str) -> dict[str, str]:
    """The source file of each, by its dispatch key."""
    return dict(_COMPILED.findall(torch._C._dispatch_dump(name)))


def _needs_kernel(name: str) -> bool:
    sources, key = _compiled_kernels(name), identity.key()
    if key in sources:
        return True
    # A library that was built without CUDA has on a GPU's machine what it lacks here.
    is_from_library = "CPU" in sources and not _TORCHS_OWN.search(sources["CPU"])
    return is_from_library and not any(_has(name, each) for each in (key, *_COMPOSITES))


def _refuse(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    message = (
        f"Could not run '{name}': its kernel is compiled CUDA code, which the fake device cannot run, and "
        f"it has none for the CPU.\n  at {describe(user_site())}"
    )
    raise fatal(UnsupportedError(message))


def replace_kernel(name: str, *, prefer_composite: bool = False) -> None:
    """Give the op `name`, as in "torchvision::nms", its CPU kernel or its composite, or else a refusal."""
    has_composite = any(_has(name, key) for key in _COMPOSITES)
    if _has(name, "CPU") and not (prefer_composite and has_composite):
        kernel = Kernel(name).run
    elif has_composite:
        kernel = library.kernel_at(name, "PrivateUse1")  # no kernel is there, so torch's table holds it
    else:
        kernel = functools.partial(_refuse, name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.of(name.partition("::")[0]).impl(name, identity.key(), hide_from_dynamo(kernel), False)


def cover() -> None:
    """Replace the kernels of all that has been loaded so far."""
    for key in (identity.key(), "CPU"):
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(key):
            if not _LEFT_ALONE.match(name) and _needs_kernel(name):
                replace_kernel(name)


def cover_if_new(packet: str, overloads: list[str]) -> None:
    """An op of a library is looked up. It may call others from C++, so all are covered."""
    for overload in overloads:
        sources = _compiled_kernels(f"{packet}.{overload}" if overload else packet)
        if not all(map(_TORCHS_OWN.search, sources.values())):
            return cover()
    return None
