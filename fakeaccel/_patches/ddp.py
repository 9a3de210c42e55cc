"""DistributedDataParallel, whose reducer is C++."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any

from fakeaccel._collectives.futures import CompressingReducers
from fakeaccel._machine.state import local
from fakeaccel._ops.pinned import pinned_allocation
from fakeaccel._registry import Changes, patch


class _PinnedBackward:
    """A backward scope that allows pinned allocations while a model that needs them is alive."""

    def __init__(self) -> None:
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()

    def __call__(self) -> contextlib.AbstractContextManager[Any]:
        needed = any(model.find_unused_parameters or model.static_graph for model in self.models)
        return pinned_allocation() if needed else contextlib.nullcontext()


@patch("torch.nn.parallel.distributed", "The reducer pins its map of unused parameters with a C++ allocator.")
def ddp_pinned_memory(module: Any, change: Changes) -> None:
    original = module.DistributedDataParallel._ddp_init_helper

    @functools.wraps(original)
    def init_helper(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        scopes = local.context.backward_scopes
        scope = next((each for each in scopes if isinstance(each, _PinnedBackward)), None)
        if scope is None:
            scopes.append(scope := _PinnedBackward())
        scope.models.add(self)

    change.replace(module.DistributedDataParallel, "_ddp_init_helper", init_helper)


@patch("torch.distributed", "The reducer's C++ hook for half precision takes only a future that is complete.")
def ddp_builtin_hooks(module: Any, change: Changes) -> None:
    if not module.is_available():
        return
    original = module._register_builtin_comm_hook

    def register(reducer: object, comm_hook_type: object) -> None:
        original(reducer, comm_hook_type)
        if comm_hook_type == module.BuiltinCommHookType.FP16_COMPRESS:
            local.context.parts[CompressingReducers].add(reducer)

    change.replace(module, "_register_builtin_comm_hook", register)
