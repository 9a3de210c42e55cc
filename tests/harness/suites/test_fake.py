"""The quick level on the fake device, generated the way a vendor's test file does it."""

import zlib

import harness
from fakeaccel._pytest.harness import Fake

harness.instantiate_suites(Fake, globals(), level="quick")

# The ops take most of the time, so a fixed eighth of them runs here. ci/demo runs them all.
for _name in list(vars(globals()["TestOpsHPU"])):
    if _name.startswith("test_") and zlib.crc32(_name.encode()) % 8:
        delattr(globals()["TestOpsHPU"], _name)
