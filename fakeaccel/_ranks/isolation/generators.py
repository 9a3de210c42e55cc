"""The global random number generators of a process: torch's for the CPU, `random`'s and numpy's."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from fakeaccel._bridge.layouts import twister_bytes
from fakeaccel._machine.generators import DEFAULT_SEED
from fakeaccel._machine.parts import Process
from fakeaccel._ranks.isolation.process_state import Isolation, Swap
from fakeaccel._ranks.scheduler import Job
from fakeaccel._registry import Changes, Scope, patch

_python_generator: Any = random.random.__self__  # type: ignore[attr-defined]


class _States:
    """The states that one process's generators have while another's are in force.

    Python and numpy take longer to give out a state than a rank takes over a collective, and few
    ranks use them. So while their bytes are as the seed left them, the seed is all that is kept.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._torch: torch.Tensor | None = None
        self._python: Any = None
        self._numpy: Any = None
        self._as_seeded: tuple[bytes, bytes | None] | None = None

    def save(self) -> None:
        self._torch = torch.default_generator.get_state()
        if self._as_seeded is not None and self._as_seeded[1] and self._as_seeded == _fingerprints():
            return
        state: Any = np.random.get_state(legacy=False)
        if "key" in state["state"]:
            state["state"]["key"] = state["state"]["key"].tolist()  # ten times quicker to set
        self._python, self._numpy, self._as_seeded = random.getstate(), (_bit_generator(), state), None

    def restore(self) -> None:
        if self._torch is None:
            torch.default_generator.manual_seed(DEFAULT_SEED + self._seed)
        else:
            torch.default_generator.set_state(self._torch)
        if self._python is None:
            _python_generator.seed(self._seed)
            np.random.seed(self._seed)
            self._as_seeded = self._as_seeded or _fingerprints()
            return
        random.setstate(self._python)
        if self._numpy[0] is not _bit_generator():
            np.random.set_bit_generator(self._numpy[0])  # type: ignore[attr-defined]
        np.random.set_state(self._numpy[1])


def _bit_generator() -> Any:
    return np.random.get_bit_generator()  # type: ignore[attr-defined]


def _fingerprints() -> tuple[bytes, bytes | None]:
    """The bytes of Python's generator, and of numpy's if it is of the usual kind."""
    bits = _bit_generator()
    return twister_bytes(_python_generator), twister_bytes(bits) if type(bits) is np.random.MT19937 else None


class _Generators(Swap):
    def __init__(self) -> None:
        _fingerprints()  # an unknown layout is refused now, and not between two turns
        self._states: dict[Process, _States] = {}

    def switch(self, old: Process, new: Process, keep: bool) -> None:
        if keep:
            self._of(old).save()
        self._of(new).restore()

    def _of(self, process: Process) -> _States:
        if process not in self._states:
            self._states[process] = _States(process.rank or 0)  # as with processes, no two start alike
        return self._states[process]


@patch("torch", "Ranks would draw from one stream of numbers, and reseed each other.", scope=Scope.JOB)
def generators_of_each_rank(module: Any, change: Changes, job: Job) -> None:
    job.parts[Isolation].swaps.insert(0, _Generators())  # early, as a factory of globals may draw
    for generator in ("torch", "random", "numpy.random"):
        change.note(f"the state of {generator}'s global generator")
