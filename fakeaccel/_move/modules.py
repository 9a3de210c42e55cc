"""Moving a module that test code has made, by its own `.to()`, once it is whole.

Nothing is called at the end of a constructor, or of a function that builds a model. So from the moment that
a module is begun, a profile function waits for the call that test code is making to return.
"""

from __future__ import annotations

import dis
import inspect
import sys
import threading
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from fakeaccel._identity import identity
from fakeaccel._move.callers import leaves
from fakeaccel._move.mode import Mover


class Constructions(threading.local):
    def __init__(self, mover: Mover) -> None:
        self._mover = mover
        self._calls: dict[FrameType, list[Module]] = {}  # each with the modules begun inside it
        self._outer_profile: Any = None

    def begin(self, module: Module, frame: FrameType) -> None:
        if (call := self._call_of_test(module, frame)) is None:
            return
        if sys.getprofile() != self._observe:
            self._calls.clear()
            self._outer_profile = sys.getprofile()
            sys.setprofile(self._observe)
        self._calls.setdefault(call, []).append(module)

    def _call_of_test(self, module: Module, frame: FrameType) -> FrameType | None:
        while (caller := frame.f_back) and frame.f_code.co_name != "<module>":
            goes_on = caller.f_code.co_name == "__init__" and _first_argument(caller) is module
            if self._mover.test_files[caller.f_code.co_filename] and not goes_on:
                return frame
            frame = caller
        return None

    def _observe(self, frame: FrameType, event: str, value: object) -> None:
        if frame not in self._calls or event != "return":
            return
        begun = self._calls.pop(frame)
        if not self._calls:
            self._restore_profile()
        if dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):  # else it has raised
            self._move({id(each) for each in begun}, [value, _first_argument(frame)])

    def _restore_profile(self) -> None:
        outer, self._outer_profile = self._outer_profile, None
        if outer is None or callable(outer):
            sys.setprofile(outer)
        else:  # cProfile's
            outer.enable()

    def _move(self, begun: set[int], results: list[object]) -> None:
        for result in leaves(results):
            held = [result] if isinstance(result, Module) else leaves(getattr(result, "__dict__", ()))
            for module in list(held):
                if id(module) in begun and self._may_move(module):
                    begun.remove(id(module))
                    module.to(torch.device(identity.name, torch.accelerator.current_device_index()))

    def _may_move(self, module: Module) -> bool:
        """Not if test code has put its parameters somewhere else."""
        with torch._C.DisableTorchFunction():
            return not any(each.is_meta or each.is_quantized for each in module.parameters())


def _first_argument(frame: FrameType) -> object:
    info = inspect.getargvalues(frame)
    if info.args:
        return info.locals.get(info.args[0])
    rest = info.locals.get(info.varargs or "")
    return rest[0] if isinstance(rest, tuple) and rest else None
