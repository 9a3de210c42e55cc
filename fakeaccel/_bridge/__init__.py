"""What depends on the insides of torch, numpy or the interpreter."""

import torch  # noqa: F401 (first, as it may install the device, which needs these modules whole)
