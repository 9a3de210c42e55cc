"""The torch function mode that sees every call, and helps those of test code."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fakeaccel._findings.policy import unreported
from fakeaccel._identity import identity
from fakeaccel._machine.state import local
from fakeaccel._move import callers, tensors
from fakeaccel._move.blame import Excused

_READ_BACK = {"numpy", "__array__", "apply_", "map_", "map2_"}
_ON_HOST = {"cpu", "pin_memory", "__dlpack__", "__dlpack_device__"}
# The position of the argument that each takes only on the CPU.
_HOST_ARGUMENTS = {"_pack_padded_sequence": 1, "tensor_split": 1}


class Mover(TorchFunctionMode):
    def __init__(self, test_files: callers.TestFiles) -> None:
        super().__init__()
        self.test_files = test_files
        self.excused = Excused(test_files)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        frame = sys._getframe(1)
        if callers.is_ours(frame):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in _HOST_ARGUMENTS:
            args = self._with_host_argument(args, _HOST_ARGUMENTS[name], frame)
        if self.test_files.is_nearest(frame):
            return self._for_test(func, name, args, kwargs, frame)
        return self._for_package(func, args, kwargs, frame)

    def _for_test(self, func: Any, name: str, args: tuple[Any, ...], kwargs: Any, frame: FrameType) -> Any:
        if name in _READ_BACK and _is_on_device(args[0]):
            hosts = [tensors.on_host(each) if _is_on_device(each) else each for each in args]
            result = func(*hosts, **kwargs)
            return args[0] if result is hosts[0] else result
        if name in _ON_HOST and _is_on_device(args[0]) and self.test_files.asked(frame):
            args = (tensors.on_host(args[0]), *args[1:])
        elif (
            name == "__set__"
            and _is_on_device(args[0])
            and _is_on_cpu(args[1])
            and self.test_files.asked(frame)
        ):
            args = (args[0], args[1].to(args[0].device))  # as for `grad`
        result = func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if name == "__set__":  # the last that is seen of a tensor that `torch.load` gives a storage
                self.excused.add(args[0])
            if name == "type" and isinstance(result, str):
                return result.replace(f".{identity.name}.", ".")
            if func is torch.device:
                is_plain_cpu = result == torch.device("cpu") and self.test_files.asked(frame)
                return torch.device(identity.name, local.index) if is_plain_cpu else result
            given = [*callers.leaves(args), *callers.leaves(kwargs)]
            on_cpu = [each for each in given if _is_on_cpu(each)]
            if on_cpu and name not in _ON_HOST:
                if all(each in self.excused for each in on_cpu):
                    self.excused.add_computed(result, on_cpu)
                return result
            stays = name in (*_ON_HOST, "__get__") or "pin_memory" in kwargs or _names_cpu(given)
            return self.made(result, frame, stays=stays)

    def _for_package(self, func: Any, args: tuple[Any, ...], kwargs: Any, frame: FrameType) -> Any:
        with torch._C.DisableTorchFunction():
            given = [*callers.leaves(args), *callers.leaves(kwargs)]
            operands = [each for each in given if isinstance(each, Tensor)]
            on_cpu = [each for each in operands if each.is_cpu]
            excused = any(each in self.excused for each in on_cpu)
            is_excused = excused and all(each in self.excused for each in on_cpu if each.dim())
        if is_excused or any(map(self.excused.has_generator, given)):
            with unreported("placement"):
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if is_excused:
                self.excused.add_computed(result, on_cpu)
            elif not on_cpu and _is_on_cpu(result) and (not operands or _names_cpu(given)):
                self.made(result, frame, stays=_names_cpu(given))
        return result

    def made(self, result: Any, frame: FrameType, *, stays: bool = False) -> Any:
        """What the caller at `frame` gets for a result that no CPU tensor has led to."""
        if not stays and _is_on_cpu(result) and self.test_files.asked(frame):
            result = tensors.on_device(result)
        if any(map(_is_on_cpu, callers.leaves(result))):
            if self.test_files.is_nearest(frame):
                self.excused.add(result)
            else:
                self.excused.add_made(result, frame, names_cpu=stays)
        return result

    def _with_host_argument(self, args: tuple[Any, ...], at: int, frame: FrameType) -> tuple[Any, ...]:
        """Test code would have left its lengths and indices on the CPU, had it known of the device."""
        if len(args) <= at or not _is_on_device(args[at]):
            return args
        if not (self.test_files.is_nearest(frame) or tensors.was_moved(args[at])):
            return args
        return (*args[:at], args[at].cpu(), *args[at + 1 :])


def _is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and identity.is_ours(value.device)


def _is_on_cpu(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu


def _names_cpu(arguments: list[object]) -> bool:
    return any(isinstance(each, str | torch.device) and str(each).startswith("cpu") for each in arguments)
