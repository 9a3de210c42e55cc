"""Hearing of every op on a few chosen CPU tensors, at no cost to any other.

A guarded tensor's class is swapped for a subclass with a `__torch_function__`. That runs each call
under a dispatch mode, where the ops' schemas say what is read and what is written.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from fakeaccel._bridge.dynamo import hide_from_dynamo
from fakeaccel._identity import identity
from fakeaccel._registry import Changes, patch

Check = Callable[[torch.Tensor, str, bool], None]  # given a tensor, the op, and whether that writes it

# Methods that read the values without any op.
_DIRECT_READS = {"tolist", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "share_memory_"}
# Ops that look at a tensor without touching its values, besides views.
_BLIND = ("new_", "sym_", "is_pinned", "is_same_size", "is_set_to", "record_stream", "_has_", "_unsafe_view")
_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}


@patch(
    "torch",
    "The host's use of pinned memory reaches no kernel of the device, so only the tensor can report it.",
    when="while a non-blocking copy is pending",
)
def guarded_tensors(module: Any, change: Changes, tensor: torch.Tensor, subclass: type[torch.Tensor]) -> None:
    tensor.__class__ = subclass
    change.note("the class of the tensors that the copy was given")


class Guard:
    """Calls `check` before any access to a guarded tensor.

    A call takes the guard off its tensors. `watch` is given them afterwards, along with the results,
    and guards again those that need it.
    """

    def __init__(self, check: Check, watch: Callable[[torch.Tensor], None]) -> None:
        self._check = check
        self._watch = watch
        hook = staticmethod(hide_from_dynamo(self._torch_function))
        members = {"__torch_function__": hook, "__slots__": ()}
        # Other subclasses have ways of their own, which a further subclass could upset.
        self._guarded: dict[type, type] = {
            cls: type(cls.__name__, (cls,), members) for cls in (torch.Tensor, torch.nn.Parameter)
        }
        self._plain = {guarded: cls for cls, guarded in self._guarded.items()}

    def add(self, tensor: torch.Tensor) -> None:
        if cls := self._guarded.get(type(tensor)):
            guarded_tensors.apply(tensor, cls)

    def remove(self, tensor: torch.Tensor) -> None:
        if cls := self._plain.get(type(tensor)):
            tensor.__class__ = cls

    def _torch_function(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        guarded = [each for each in _tensors((args, *kwargs.values())) if type(each) in self._plain]
        if not guarded:  # it is inside something other than a list, such as a slice
            with torch._C.DisableTorchFunctionSubclass(), _Mode(self._check):
                return func(*args, **kwargs)
        result = None
        name = getattr(func, "__name__", "")
        try:
            for each in guarded:
                self.remove(each)
            if name in _DIRECT_READS:
                self._check(args[0], name, False)
            with (
                contextlib.nullcontext() if name == "__get__" or name in _DIRECT_READS else _Mode(self._check)
            ):
                result = func(*args, **kwargs)
        finally:
            with torch._C.DisableTorchFunction():
                for each in guarded + ([] if name in _DIRECT_READS else _tensors(result)):
                    self._watch(each)
        return result


class _Mode(TorchDispatchMode):
    def __init__(self, check: Check) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.check = check

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import it

    @hide_from_dynamo
    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func._can_decompose():  # inference mode hands such ops over whole, and `to` may be a view or not
            with self:
                return func.decompose(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if _touches_values(func, args, kwargs):
                for position, argument in enumerate(func._schema.arguments):
                    alias = argument.alias_info
                    if alias is None or alias.is_write:
                        value = args[position] if position < len(args) else kwargs.get(argument.name)
                        for tensor in _tensors(value):
                            self.check(tensor, func._opname, alias is not None)
        return func(*args, **kwargs)


def _touches_values(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the host does. A copy to or from the device is the work of a stream."""
    name = op._opname
    if name in _COPIES:
        devices = [each.device for each in _tensors(args)] + [kwargs.get("device")]
        return not any(each and identity.is_ours(each) for each in devices)
    return not (name.startswith(_BLIND) or name.endswith("_like") or torch.Tag.inplace_view in op.tags)


def _tensors(value: object) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []
