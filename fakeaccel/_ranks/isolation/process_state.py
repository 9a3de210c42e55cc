"""The globals that each process would have a copy of, which change hands with the baton."""

from __future__ import annotations

import collections
import copy
import functools
import itertools
import operator
import os
import sys
from typing import Any, NamedTuple

import torch

from fakeaccel._machine.state import Context
from fakeaccel._ranks.isolation.flags import Flags
from fakeaccel._ranks.isolation.generators import Generators

_INHERIT, _COPY = object(), object()  # the caller's value, or a copy of it


class _Variable(NamedTuple):
    """A global that a library sets, when imported, to the number in an environment variable."""

    name: str


_LOSS = "torch.distributed.tensor.parallel.loss"


class _LossParallel:
    """Whether `loss_parallel` has its entries in DTensor's table of handlers. The others there are shared."""

    @property
    def enabled(self) -> bool:
        loss: Any = sys.modules.get(_LOSS)
        return next(iter(loss.customized_loss_ops)) in loss.DTensor._op_dispatcher._custom_op_handlers

    @enabled.setter
    def enabled(self, value: bool) -> None:
        loss = sys.modules[_LOSS]
        (loss._enable_custom_loss_ops if value else loss._disable_custom_loss_ops)()


_loss_parallel, _flags = _LossParallel(), Flags()
_MODULE_HOOKS = (
    *("forward_pre_hooks", "forward_hooks", "forward_hooks_always_called", "forward_hooks_with_kwargs"),
    *("backward_pre_hooks", "backward_hooks"),
)

# By module: the path to an attribute, and how to make a new process's value, or where it comes from.
_GLOBALS: dict[str, dict[str, Any]] = {
    "sys": dict.fromkeys(("argv", "excepthook", "stdout", "stderr"), _INHERIT),
    "builtins": {"print": _INHERIT},
    "warnings": dict.fromkeys(("filters", "warn", "showwarning", "_showwarnmsg_impl"), _INHERIT),
    "torch.nn.functional": {"scaled_dot_product_attention": _INHERIT},  # `context_parallel` replaces it
    "torch.nn.modules.module": {
        # `accelerate.init_empty_weights` replaces these.
        **dict.fromkeys(("Module.register_parameter", "Module.register_buffer"), _INHERIT),
        **{f"_global_{name}": _COPY for name in (*_MODULE_HOOKS, "is_full_backward_hook")},
    },
    "torch.optim.optimizer": {f"_global_optimizer_{when}_hooks": _COPY for when in ("pre", "post")},
    "torch.nn.utils.parametrize": {"_cache_enabled": int, "_cache": dict},
    "torch.utils._device": {"CURRENT_DEVICE": type(None)},
    "torch.utils._python_dispatch": dict.fromkeys(
        (
            "_is_in_torch_dispatch_mode",
            "_is_in_non_infra_torch_dispatch_mode",
            "_is_in_any_mode_without_ignore_compile_internals",
        ),
        bool,
    ),
    "torch.distributed.distributed_c10d": dict.fromkeys(("_backend", "_default_pg_init_method"), type(None)),
    "torch.nn.parallel.distributed": {"DistributedDataParallel._active_ddp_module": type(None)},
    "torch.distributed.tensor._random": {"_rng_tracker": type(None)},
    "torch.distributed.tensor._redistribute": {
        "_FORCE_MIN_COST_REDISTRIBUTION_PLAN": type(None),
        "_DISABLE_REDISTRIBUTE_TRANSFORM_OPTIMIZATION": bool,
    },
    __name__: {"_loss_parallel.enabled": bool, "_flags.values": _INHERIT},
    "torch.distributed.fsdp._debug_utils": {
        "SimpleProfiler.profiling": set,
        "SimpleProfiler.results": lambda: collections.defaultdict(float),
    },
    "torch.distributed._shard.api": {"_CURRENT_PROCESS_GROUP": type(None)},
    "torch.distributed.checkpoint._async_process_executor": {"_CHECKPOINT_PROCESS": type(None)},
    "torch._subclasses.fake_tensor": {"FakeTensorMode.cache": dict},
    "accelerate.state": {
        f"{name}._shared_state": dict for name in ("PartialState", "AcceleratorState", "GradientState")
    },
    "lightning_utilities.core.rank_zero": {"rank_zero_only.rank": _Variable("RANK")},
    "torchmetrics.utilities.prints": {"rank_zero_only.rank": _Variable("LOCAL_RANK")},
}


class _Slots:
    """Those of `_GLOBALS` that are there: the object that holds each, its name and its fresh value."""

    def __init__(self) -> None:
        self.holders: list[Any] = []
        self.names: list[str] = []
        self.fresh: list[Any] = []
        self._missing = [(module, *each) for module, names in _GLOBALS.items() for each in names.items()]
        self._modules = 0

    def read(self) -> list[Any]:
        if len(sys.modules) != self._modules:
            self._modules = len(sys.modules)
            self._missing = [each for each in self._missing if not self._find(*each)]
        return list(map(getattr, self.holders, self.names))

    def write(self, old: list[Any], new: list[Any]) -> None:
        for position in itertools.compress(itertools.count(), map(operator.is_not, old, new)):
            setattr(self.holders[position], self.names[position], new[position])

    def _find(self, module: str, path: str, fresh: Any) -> bool:
        holder_name, _, name = path.rpartition(".")
        holder = sys.modules.get(module)
        if holder_name:
            holder = getattr(holder, holder_name, None)
        if found := hasattr(holder, name):
            self.holders.append(holder)
            self.names.append(name)
            self.fresh.append(fresh)
        return found


_slots = _Slots()
_environ: Any = os.environ


class ProcessState:
    """The globals of the caller, or of one rank. They are up to date here only while not in force."""

    def __init__(
        self, context: Context, parent: ProcessState | None = None, variables: dict[str, str] | None = None
    ) -> None:
        self.context = context
        self.parent = parent
        self.main = sys.modules["__main__"]
        self.dtype = torch.get_default_dtype()
        self.generators = Generators(context.rank or 0)  # as in real processes, no two ranks start alike
        self.values: list[Any] = []
        self.variables = variables or {}
        self.environment = _environ._data
        self.discarded = False
        if variables is not None:
            self.environment = self.environment | dict(map(_encode, variables.items()))

    def hand_over(self, other: ProcessState) -> None:
        """Save the globals here, and put those of `other` in force."""
        self.values, self.main = _slots.read(), sys.modules["__main__"]
        self.dtype = torch.get_default_dtype()
        if not self.discarded:
            self.generators.save()

        other._fill()
        _slots.write(self.values, other.values)
        sys.modules["__main__"] = other.main
        if other.dtype is not self.dtype:
            torch._C._set_default_dtype(other.dtype)
        other.generators.restore()
        _export(_environ._data, other.environment)
        _environ._data = other.environment

    def _fill(self) -> None:
        """Take a new process's value of each global that has appeared since this state was last in force."""
        for position in range(len(self.values), len(_slots.fresh)):
            fresh = _slots.fresh[position]
            if isinstance(fresh, _Variable):
                self.values.append(int(self.variables.get(fresh.name, 0)))
            elif self.parent and fresh in (_INHERIT, _COPY):
                value = self.parent.values[position]
                self.values.append(copy.copy(value) if fresh is _COPY else value)
            else:
                self.values.append(fresh())


@functools.cache
def _encode(variable: tuple[str, str]) -> tuple[Any, Any]:
    return _environ.encodekey(variable[0]), _environ.encodevalue(variable[1])


def _export(old: dict[Any, Any], new: dict[Any, Any]) -> None:
    """Bring the C library's environment, which C++ and child processes read, from `old` to `new`."""
    for key in itertools.compress(new, map(operator.is_not, map(old.get, new), new.values())):
        os.putenv(key, new[key])
    for key in itertools.filterfalse(new.__contains__, old):
        os.unsetenv(key)
