"""A function under test, with what may be asked of it on any hardware."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from harness._vendor.tolerances import EXACT, Tolerance

# Takes the arguments and the outputs, all on CPU. Gives the outputs in a form that is unique.
Canonical = Callable[[tuple[Any, ...], dict[str, Any], list[Any]], list[Any]]


@dataclasses.dataclass(frozen=True)
class Subject:
    name: str
    fn: Callable[..., object]
    dtype: torch.dtype
    floor: Tolerance = EXACT  # no tolerance is tighter than this
    canonical: Canonical | None = None
    portable_outputs: int | None = None  # how many of its outputs are the same on every device, if not all
    avoids: frozenset[str] = frozenset()  # the names of forms that it is not given

    pointwise: bool = False  # each element comes from one element of each operand, by one rounding
    uninitialised: bool = False  # its values are unspecified
    sees_memory: bool = False  # its result depends on the layout of its operands
    structured: bool = False  # its operands hold more than numbers, such as pivots: only their layout varies
    counts: bool = False  # its integers are sizes or degrees, so that a large one would never finish
    unique_indices: bool = False  # repeated indices leave its result unspecified
    picks_one: bool = False  # among equal elements it picks any, and the gradient follows its pick
    portable_nan: bool = False  # what it makes of NaN and infinity is the same everywhere
    promotes: bool = False  # it takes operands of different dtypes
    takes_scalars: bool = False  # its second operand may be a number, or a 0-dim tensor on CPU
    hand_written: bool = False  # vendors commonly write its kernel themselves
