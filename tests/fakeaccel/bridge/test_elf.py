import ctypes
import sys
from pathlib import Path

import pytest
import torch

from fakeaccel._bridge import elf


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other formats")
def test_a_variable_is_where_the_loader_has_put_it():
    path, name = (
        str(Path(torch.__file__).with_name("lib") / "libc10.so"),
        "_ZN3c104impl26device_guard_impl_registryE",
    )
    offset, size = elf.variables(path, b"_ZN3c104impl")[name.encode()]
    address = ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(path), name))
    assert elf.mappings("libc10.so")[0].start + offset == address
    assert size % 8 == 0 and size >= 8 * len(torch._C._autograd.DeviceType.__members__)
