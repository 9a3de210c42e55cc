"""Raising a `RecursionError` early, rather than where C++ cannot take it.

Up to Python 3.11, C calls count towards the limit. torch's boxed calls segfault if they reach it while
they convert an argument, and the autograd engine aborts if the guard does.
"""

import functools
from typing import Any, cast

_LEVELS = 8  # more than lie between a caller of this and the deepest of those

_NESTED: Any = functools.reduce(lambda inner, _: (inner,), range(_LEVELS), cast(Any, ()))

# `isinstance` enters one level for each nested tuple, at a tenth of the cost of a Python call.
require_stack = functools.partial(isinstance, None, _NESTED)
