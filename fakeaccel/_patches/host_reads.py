"""Reads that torch itself refuses for a tensor on a device, and that are findings like any other."""

from __future__ import annotations

import functools
from typing import Any

from fakeaccel._findings.policy import unreported
from fakeaccel._findings.reporting import report_error
from fakeaccel._identity import identity
from fakeaccel._registry import Changes, patch


@patch("torch", "`.numpy()` is refused before any kernel of the device, and the program could go on.")
def numpy_of_device_tensors(module: Any, change: Changes) -> None:
    original = module.Tensor.numpy

    @functools.wraps(original)
    def numpy(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(self, *args, **kwargs)
        except TypeError as error:
            is_about_the_device = "Tensor.cpu()" in str(error) and identity.is_ours(self.device)
            if not is_about_the_device or hasattr(error, "finding"):  # a subclass or a mode comes here twice
                raise
            report_error(error, "placement", mend="Fetch it first, with .cpu().", device=self.device)
        with unreported("sync"):
            return self.cpu().numpy(*args, **kwargs)

    change.replace(module.Tensor, "numpy", numpy)
