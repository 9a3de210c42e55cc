"""fakeaccel's stand-in for Gaudi's Python package.

Only this top level is a file, so that a child process can find it before it has imported torch.
"""

import importlib as _importlib

_importlib.import_module("torch")  # in a child process, this installs the device and the rest of the stand-in

__getattr__ = _importlib.import_module("fakeaccel._libraries.gaudi.importer").attribute_hook(__name__)
