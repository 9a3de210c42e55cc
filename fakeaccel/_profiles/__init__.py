"""Hardware as data."""

import torch  # noqa: F401 (first, as it may install the device, which needs these modules whole)
