"""The global random number generators of a process: torch's for the CPU, `random`'s and numpy's."""

from __future__ import annotations

import _random
import ctypes
import random
from typing import Any

import numpy as np
import torch

from fakeaccel._machine.generators import DEFAULT_SEED

_TWISTER_BYTES = 625 * 4  # its key and its position
_python_generator: Any = random.random.__self__  # type: ignore[attr-defined]


class Generators:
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
    header, bits = object.__basicsize__, _bit_generator()
    python = ctypes.string_at(id(_python_generator) + header, _random.Random.__basicsize__ - header)
    usual = type(bits) is np.random.MT19937
    return python, ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES) if usual else None
