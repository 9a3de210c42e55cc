"""What test code makes or compares without passing a torch function mode."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fakeaccel._bridge import builtins
from fakeaccel._bridge.dynamo import hide_from_dynamo
from fakeaccel._findings.policy import Handler, policy
from fakeaccel._identity import identity
from fakeaccel._machine.state import machine
from fakeaccel._move.callers import TestFiles, is_ours
from fakeaccel._move.mode import Mover
from fakeaccel._move.modules import Constructions
from fakeaccel._registry import Changes, patch

_WHEN = "under `pytest --fakeaccel-move`"
_LEGACY_TYPES = ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


@contextlib.contextmanager
def moving(test_files: TestFiles) -> Iterator[None]:
    """Put what the code in `test_files` makes on the device."""
    mover = Mover(test_files)

    def is_tests_mix() -> bool:
        """A real program would have built the module from CPU tensors, and moved it afterwards."""
        return test_files.is_nearest(sys._getframe()) or test_files.builds_module(sys._getframe())

    with contextlib.ExitStack() as stack:
        for each in _PATCHES:
            stack.callback(each.apply(mover).undo)
        stack.enter_context(policy.handling(Handler(is_tests_mix, allowed=("placement",))))
        stack.enter_context(policy.handling(Handler(_cpu_refuses_too, allowed=("unsupported",))))
        stack.enter_context(mover)
        yield


def _cpu_refuses_too() -> bool:
    """Whether the CPU's kernel has just refused a dtype. That still raises, as the suite may expect."""
    return "not implemented for" in str(sys.exc_info()[1])


def _seen_by(mover: Mover, constructor: Callable[..., Any], depth: int = 1) -> Callable[..., Any]:
    def construct(*args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe(depth)
        is_alias = len(args) == 1 and isinstance(args[0], torch.Tensor) and mover.test_files.asked(frame)
        if is_alias and args[0].dtype == getattr(constructor, "dtype", None):
            return torch.Tensor(args[0])  # which, unlike `torch.FloatTensor`, takes any device
        result = constructor(*args, **kwargs)
        if is_ours(frame) or any(isinstance(each, torch.Tensor | torch.UntypedStorage) for each in args):
            return result
        with torch._C.DisableTorchFunction():
            return mover.made(result, frame, stays=kwargs.get("device") is not None)

    return hide_from_dynamo(construct)


class _LegacyType(type):
    """Stands for a type such as `torch.FloatTensor`, which can be neither changed nor subclassed."""

    original: Any
    construct: Callable[..., Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.construct(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        is_tensor = isinstance(value, torch.Tensor)
        return is_tensor and (value.dtype, value.layout) == (cls.original.dtype, cls.original.layout)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.original, name)


@patch("torch", "`from_numpy` and the legacy constructors pass no torch function mode.", when=_WHEN)
def moved_constructors(module: Any, change: Changes, mover: Mover) -> None:
    for name in ("from_numpy", "frombuffer"):
        original = getattr(module, name)
        change.replace(module, name, builtins.Builtin(original, _seen_by(mover, original)))
    change.replace(module.Tensor, "__new__", staticmethod(_seen_by(mover, module.Tensor.__new__)))
    for name in (f"{each}Tensor" for each in _LEGACY_TYPES):
        original = getattr(module, name)
        fields = {"original": original, "construct": staticmethod(_seen_by(mover, original, depth=2))}
        change.replace(module, name, _LegacyType(f"torch.{name}", (), fields))  # `Tensor.type` reads the name
    set_default = module._C._set_default_tensor_type
    change.replace(
        module._C, "_set_default_tensor_type", lambda kind: set_default(getattr(kind, "original", kind))
    )


@patch("torch.nn", "A module that test code makes is moved when its constructor has returned.", when=_WHEN)
def moved_modules(module: Any, change: Changes, mover: Mover) -> None:
    original, constructions = module.Module.__init__, Constructions(mover)

    @functools.wraps(original)
    def __init__(self: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            constructions.begin(self, sys._getframe())

    change.replace(module.Module, "__init__", __init__)


@patch("torch", "A seeded test expects the CPU's random numbers, and makes CPU generators.", when=_WHEN)
def moved_generators(module: Any, change: Changes, mover: Mover) -> None:
    metaclass = type(module.Generator)
    construct = metaclass.__call__

    def __call__(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        made = construct(cls, *args, **kwargs)
        if cls is module.Generator:  # other classes have the same metaclass
            mover.excused.note_generator(made, sys._getframe(1))
        return made

    change.replace(metaclass, "__call__", __call__)
    change.on_undo(setattr, machine.generators, "draws_on_cpu", False)
    machine.generators.draws_on_cpu = True


@patch("torch.testing._comparison", "`assert_close` compares devices as well as values.", when=_WHEN)
def moved_comparisons(module: Any, change: Changes, mover: Mover) -> None:
    compare = module.TensorLikePair._compare_attributes

    def _compare_attributes(self: Any, *args: Any) -> None:
        if mover.test_files.is_nearest(sys._getframe()):
            self.check_device = False
        compare(self, *args)

    change.replace(module.TensorLikePair, "_compare_attributes", _compare_attributes)


@patch("torch.utils.data", "A worker cannot use test code's tensors, nor can those be pinned.", when=_WHEN)
def moved_loaders(module: Any, change: Changes, mover: Mover) -> None:
    original = module.DataLoader._get_iterator

    def _get_iterator(self: Any) -> Any:
        alone = object.__new__(type(self))
        vars(alone).update(vars(self), num_workers=0, timeout=0, pin_memory=False)
        return original(alone)

    def __iter__(self: Any) -> Any:
        return self._get_iterator()  # there are no workers to keep

    change.replace(module.DataLoader, "_get_iterator", _get_iterator)
    change.replace(module.DataLoader, "__iter__", __iter__)


@patch("torch.amp", "Autocast for the CPU would leave test code's tensors as they are.", when=_WHEN)
def moved_autocast(module: Any, change: Changes, mover: Mover) -> None:
    original = module.autocast.__init__

    @functools.wraps(original)
    def __init__(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if (
            device_type == "cpu"
            and not torch.compiler.is_compiling()
            and mover.test_files.asked(sys._getframe(1))
        ):
            device_type, dtype = identity.name, dtype or torch.get_autocast_dtype("cpu")
        original(self, device_type, dtype, *args, **kwargs)

    change.replace(module.autocast, "__init__", __init__)


@patch("threading", "A torch function mode is one thread's, and ranks are threads.", when=_WHEN)
def moved_threads(module: Any, change: Changes, mover: Mover) -> None:
    original = module.Thread._bootstrap_inner

    def _bootstrap_inner(self: Any) -> None:
        with mover:
            original(self)

    change.replace(module.Thread, "_bootstrap_inner", _bootstrap_inner)


_PATCHES = (
    moved_constructors,
    moved_modules,
    moved_generators,
    moved_comparisons,
    moved_loaders,
    moved_autocast,
    moved_threads,
)
