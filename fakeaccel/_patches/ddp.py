"""DistributedDataParallel, whose reducer is C++."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import weakref
from typing import Any

import torch

from fakeaccel._collectives.futures import CompressingReducers
from fakeaccel._machine.state import local
from fakeaccel._ops.pinned import pinned_allocation
from fakeaccel._registry import Changes, patch

_SMALL_GROUP = 8  # up to this size, DDP makes exactly the calls that it makes on hardware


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


@patch(
    "torch.distributed",
    "To compare their models, each of n ranks makes and reads n tensors, which costs a job n squared.",
)
def ddp_model_comparison(module: Any, change: Changes) -> None:
    """Large groups compare a digest first. Wherever the models differ, torch's own check says how."""
    if not module.is_available():
        return
    from fakeaccel._collectives.group import Group

    original = module._verify_params_across_processes

    def verify(process_group: Any, params: list[torch.Tensor], logger: object) -> None:
        is_large = isinstance(process_group, Group) and process_group.size() > _SMALL_GROUP
        if not (is_large and params and _all_alike(process_group, params)):
            original(process_group, params, logger)

    change.replace(module, "_verify_params_across_processes", verify)


def _all_alike(group: Any, params: list[torch.Tensor]) -> bool:
    layouts = repr([(each.shape, each.stride()) for each in params])
    digest = int.from_bytes(hashlib.sha256(layouts.encode()).digest()[:8], "little", signed=True)
    own = torch.tensor([digest], device=params[0].device)
    group._allgather_base(digests := own.new_empty(group.size()), own).wait()
    return bool((digests.cpu() == digest).all())
