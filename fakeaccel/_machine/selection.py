"""The part of a region that a kernel with an index touches."""

from __future__ import annotations

from collections.abc import Callable

import torch

from fakeaccel._machine.tensors import Geometry


class Selection:
    """The elements of one region that one kernel touches. They are worked out only if a race is suspected."""

    __slots__ = ("_pick", "_region")

    def __init__(
        self, allocation: object, geometry: Geometry, pick: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        self._region = id(allocation), geometry  # it must not keep the bytes alive
        self._pick = pick

    def narrows(self, allocation: object, geometry: Geometry) -> bool:
        return self._region == (id(allocation), geometry)

    def mask(self) -> torch.Tensor:
        """A flat CPU tensor that is true for each element that is touched."""
        shape = self._region[1][1]
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            mask = torch.zeros(shape, dtype=torch.bool, device="cpu").flatten()
            try:
                mask[self._pick(torch.arange(len(mask), device="cpu").view(shape)).flatten()] = True
            except (IndexError, RuntimeError):  # the kernel itself says what is wrong with its index
                mask.zero_()
        return mask
