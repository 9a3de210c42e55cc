"""The C++ objects through which torch reaches a GPU outside the dispatcher.

They are its device guard, its hooks, DDP's timer and the stubs of its kernels.

`Slots()` finds each and checks its layout, and writes nothing. Once they are filled, C++ has a current CUDA
device for each thread, and never calls Python or NVIDIA's driver for it.
"""

from __future__ import annotations

import ctypes
import os
import platform
import sys
from collections.abc import Sequence
from typing import Any

import torch

from fakeaccel._bridge import elf
from fakeaccel._errors import UnsupportedError

_Word = ctypes.c_size_t
_WORD = ctypes.sizeof(_Word)
_CPU, _CUDA, _NO_DEVICE_TYPE = 0, 1, 127
_HEADER = 2  # the words before a vtable's functions: an offset, and the type's information
_MAX_FUNCTIONS = 96  # more than a guard or the hooks have
_SAMPLE_STUB = "_ZN2at6native22_fused_sdp_choice_stubE"

# The virtual functions of at::AcceleratorHooksInterface, after its two destructors.
_IS_BUILT, _IS_AVAILABLE, _HAS_PRIMARY_CONTEXT, _INIT = 2, 3, 4, 5
# Of those four and the next eight, which ones only return zero in a build without CUDA. The others throw.
_RETURN_ZERO = [True, True, False, False, True, False, False, False, False, True, False, False]
_ZERO, _BRANCH_TARGET = bytes.fromhex("31c0c3"), bytes.fromhex("f30f1efa")  # xor eax, eax; ret. endbr64


def _unknown(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"fakeaccel cannot be CUDA on this build of torch {torch.__version__}, whose {what} it does not "
        "recognise: use a CPU or CUDA wheel of a version that it is tested with"
    )


def _words(address: int, count: int) -> Any:
    return (_Word * count).from_address(address)


def _word(address: int) -> int:
    return _Word.from_address(address).value


def _immortal(words: Sequence[int]) -> int:
    """The address of a table that C++ may still read after Python has shut down."""
    table = (_Word * len(words))(*words)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))
    return ctypes.addressof(table)


def _path_of(library: str) -> str:
    return os.path.join(os.path.dirname(torch.__file__), "lib", f"lib{library}.so")


def _symbol(library: str, name: str) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(_path_of(library), os.RTLD_NOLOAD), name))
    except (OSError, ValueError):
        raise _unknown(f"lib{library}.so") from None


def _call(function: int) -> int:
    return int(ctypes.PYFUNCTYPE(_Word)(function)())


def _class_of(instance: int) -> bytes:
    """The mangled name of a C++ object's class, from its vtable."""
    return ctypes.string_at(_word(_word(_word(instance) - _WORD) + _WORD)) if instance else b""


def _returns_zero(function: int) -> bool:
    return ctypes.string_at(function, 8).removeprefix(_BRANCH_TARGET).startswith(_ZERO)


def _find_guards() -> Any:
    guards = _words(_symbol("c10", "_ZN3c104impl26device_guard_impl_registryE"), 2)
    is_cudas = not guards[_CUDA] or any(
        name in _class_of(guards[_CUDA]) for name in (b"CUDAGuardImpl", b"FakeGuardImpl", b"NoOpDevice")
    )
    if not (b"NoOpDeviceGuardImpl" in _class_of(guards[_CPU]) and is_cudas):
        raise _unknown("table of device guards")
    if not hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        raise _unknown("stand-in for CUDA's device guard")
    return guards


def _find_hooks() -> int:
    hooks = _call(_symbol("torch_cpu", "_ZN2at6detail12getCUDAHooksEv"))
    if b"CUDAHooks" not in _class_of(hooks):
        raise _unknown("CUDA hooks")
    return hooks


def _find_bare_vtable() -> list[int]:
    """That of the hooks in a build without CUDA, which know of no cuDNN and no driver."""
    vtable = list(_words(_symbol("torch_cpu", "_ZTVN2at18CUDAHooksInterfaceE"), _HEADER + _MAX_FUNCTIONS))
    if vtable[:_HEADER] != [0, _symbol("torch_cpu", "_ZTIN2at18CUDAHooksInterfaceE")]:
        raise _unknown("CUDA hooks")
    if list(map(_returns_zero, vtable[_HEADER + _IS_BUILT :][: len(_RETURN_ZERO)])) != _RETURN_ZERO:
        raise _unknown("CUDA hooks")
    return vtable


def _find_timer_keys() -> list[ctypes.c_int8]:
    """The keys of libstdc++'s unordered_map from a device type to a maker of timers."""
    registry = _call(_symbol("torch_cpu", "_ZN4c10d13TimerRegistryEv"))
    _, buckets, node, count = _words(registry, 4)
    load_factor = ctypes.c_float.from_address(registry + 4 * _WORD).value
    if not (0 < count <= buckets < 100 and load_factor == 1):
        raise _unknown("table of DDP's timers")
    keys: list[ctypes.c_int8] = []
    while node and len(keys) < count:
        keys.append(ctypes.c_int8.from_address(node + _WORD))
        node = _word(node)
    if node or len(keys) != count or _CPU not in [key.value for key in keys]:
        raise _unknown("table of DDP's timers")
    return keys


def _find_stub_kernels() -> list[Any]:
    """The pointers by which a composite calls a CUDA kernel without the dispatcher.

    Each is the second word of a DispatchStub. The first is the CPU's kernel, once that has been used.
    """
    if not (in_cuda := elf.mappings("libtorch_cuda.so")):
        return []
    in_cpu, variables = (
        elf.mappings("libtorch_cpu.so"),
        elf.variables(_path_of("torch_cpu"), b"_ZN2at6native"),
    )
    sample = _symbol("torch_cpu", _SAMPLE_STUB)
    sample_offset, stub_size = variables[_SAMPLE_STUB.encode()]
    candidates = [sample - sample_offset + offset for offset, size in variables.values() if size == stub_size]
    stubs = [each for each in candidates if any(_word(each + _WORD) in part for part in in_cuda)]
    if sample not in stubs or not all(any(_word(each) in part for part in (*in_cpu, [0])) for each in stubs):
        raise _unknown("table of CUDA kernels")
    return [_Word.from_address(each + _WORD) for each in stubs]


class Slots:
    def __init__(self) -> None:
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            raise UnsupportedError(
                f"fakeaccel can be CUDA only on Linux on x86-64, and this is {sys.platform} on "
                f"{platform.machine()}: leave out the cuda setting to get a device named hpu"
            )
        if torch.version.hip or torch._C._has_xpu:
            raise _unknown("accelerator")
        self._guards = _find_guards()
        self._hooks = _find_hooks()
        self._bare_vtable = _find_bare_vtable()
        self._timer_keys = _find_timer_keys()
        self._stub_kernels = _find_stub_kernels()

    def vacate(self) -> None:
        """Put the driver out of C++'s reach, as it is in a build without CUDA."""
        self._guards[_CUDA] = 0
        for kernel in self._stub_kernels:
            kernel.value = 0
        self._set_hooks({})
        for key in self._timer_keys:
            if key.value == _CUDA:  # it records real events
                key.value = _NO_DEVICE_TYPE

    def fill(self) -> None:
        returns_zero = self._bare_vtable[_HEADER + _IS_BUILT]
        # torch installs its own FakeGuardImpl, but only over a guard that counts no devices.
        self._guards[_CUDA] = decoy = _immortal([_immortal([returns_zero] * _MAX_FUNCTIONS)])
        torch._C._ensureCUDADeviceGuardSet()
        guard, self._guards[_CUDA] = self._guards[_CUDA], 0
        if guard == decoy or b"FakeGuardImpl" not in _class_of(guard):
            raise _unknown("stand-in for CUDA's device guard")
        vtable = _word(guard)
        returns_one = _word(vtable)  # `type()`, whose answer is CUDA
        if _call(returns_one) & 0xFF != _CUDA:
            raise _unknown("stand-in for CUDA's device guard")
        self._guards[_CUDA] = _immortal([vtable])  # torch's own instance may end with this thread
        answers = dict.fromkeys((_IS_BUILT, _IS_AVAILABLE, _HAS_PRIMARY_CONTEXT), returns_one)
        self._set_hooks(answers | {_INIT: returns_zero})

    def _set_hooks(self, functions: dict[int, int]) -> None:
        vtable = [functions.get(at, word) for at, word in enumerate(self._bare_vtable, -_HEADER)]
        _words(self._hooks, 1)[0] = _immortal(vtable) + _HEADER * _WORD
