"""Moving a module that test code has made, by its own `.to()`, once it is whole.

Nothing is called at the end of a constructor, or of a function that builds a model. So from the moment that
a module is begun, a profile function waits for the call that test code is making to return.
"""

from __future__ import annotations

import dis
import sys
import threading
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from fakeaccel._bridge.sites import is_user_file
from fakeaccel._identity import identity
from fakeaccel._machine.state import local
from fakeaccel._move.callers import first_argument, leaves
from fakeaccel._move.mode import Mover


class Constructions(threading.local):
    def __init__(self, mover: Mover) -> None:
        self._mover = mover
        self._calls: dict[FrameType, list[Module]] = {}  # each with the modules begun inside it
        self._outer_profile: Any = None

    def begin(self, module: Module, frame: FrameType) -> None:
        if (call := self._call_of_test(module, frame)) is None or _is_told_cpu(call):
            return
        if sys.getprofile() != self._observe:
            self._calls.clear()
            self._outer_profile = sys.getprofile()
            sys.setprofile(self._observe)
        self._calls.setdefault(call, []).append(module)

    def _call_of_test(self, module: Module, frame: FrameType) -> FrameType | None:
        while (caller := frame.f_back) and frame.f_code.co_name != "<module>":
            goes_on = caller.f_code.co_name == "__init__" and first_argument(caller) is module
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
            self._move({id(each) for each in begun}, [value, first_argument(frame)])

    def _restore_profile(self) -> None:
        outer, self._outer_profile = self._outer_profile, None
        if outer is None or callable(outer):
            sys.setprofile(outer)
        else:  # cProfile's
            outer.enable()

    def _move(self, begun: set[int], results: list[object]) -> None:
        device = torch.device(identity.name, local.index)
        unmoved = set(begun)
        for result in leaves(results):
            held = [result] if isinstance(result, Module) else leaves(getattr(result, "__dict__", ()))
            for module in list(held):
                if id(module) in unmoved and not _is_placed(module, begun, device):
                    unmoved.remove(id(module))
                    module.to(device)


def _is_placed(module: Module, begun: set[int], device: torch.device) -> bool:
    """Whether test code has put some of it elsewhere, as when it wraps a module that it has moved."""
    with torch._C.DisableTorchFunction():
        for part in module.modules():
            for each in part.parameters(recurse=False):
                is_new = each.is_cpu and id(part) in begun and not each.is_quantized
                if each.device != device and not is_new:
                    return True
    return False


def _is_told_cpu(frame: FrameType) -> bool:
    """Whether a constructor of torch's was given `device="cpu"`. For the package's, it may be a default."""
    return not is_user_file[frame.f_code.co_filename] and str(frame.f_locals.get("device")) == "cpu"
