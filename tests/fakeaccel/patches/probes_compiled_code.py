"""For each patch about compiled CUDA code, a program that needs it. tests/libraries has the real libraries."""

import importlib
import os
import pathlib
import sys
import tempfile

import torch

import fakeaccel
from tests.fakeaccel.compiled_code import compiled_op, driver, import_extension
from tests.fakeaccel.patches.probing import with_settings

_as_cuda = with_settings("cuda=1")

_STUBS = {
    "triton/__init__.py": """
class JITFunction:
    run = __call__ = None
class runtime:
    class Autotuner:
        _bench = check_disk_cache = None
""",
    "triton/backends/nvidia/driver.py": """
CudaUtils = CudaLauncher = None
class CudaDriver:
    is_active = get_empty_cache_for_benchmark = None
""",
    "triton/language/extra/libdevice.py": "",
    "triton/language/extra/cuda/libdevice.py": "",
    "bitsandbytes/__init__.py": "from . import cextension, cuda_specs",
    "bitsandbytes/cuda_specs.py": "get_cuda_specs = lambda: 'CUDA 13'",
    "bitsandbytes/cextension.py": "class BNBNativeLibrary: _lib = __getattr__ = None",
}


def _import_stub(name):
    for each in [each for each in sys.modules if each.partition(".")[0] == name]:
        del sys.modules[each]
    with tempfile.TemporaryDirectory() as folder:
        for path, source in _STUBS.items():
            (file := pathlib.Path(folder, path)).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(source)
        sys.path.insert(0, folder)
        return importlib.import_module(name)


def _without_triton(probe):
    """torch has imported the real one, where that is installed."""
    prepare = _as_cuda(probe).prepare
    probe.prepare = lambda: (sys.modules.pop("triton", None), prepare())
    return probe


def _is_refused(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except fakeaccel.UnsupportedError as error:
        return "compiled CUDA code" in str(error)
    return False


@_without_triton
def triton_driver():
    nvidia = _import_stub("triton").backends.nvidia.driver
    assert nvidia.CudaUtils().get_device_properties(0)["warpSize"] == 32


@_without_triton
def triton_autotuner():
    assert _import_stub("triton").runtime.Autotuner()._bench(config=None)


@_without_triton
def triton_kernels():
    _import_stub("triton").JITFunction().run(grid=(1,), warmup=True)


@_as_cuda
def bitsandbytes_build():
    assert _import_stub("bitsandbytes").cuda_specs.get_cuda_specs() is None


@_as_cuda
def bitsandbytes_kernels():
    assert _is_refused(_import_stub("bitsandbytes").cextension.BNBNativeLibrary().cget_managed_ptr)


@_as_cuda
def cuda_hub_kernels():
    assert os.environ["USE_HUB_KERNELS"] == "0"


@_as_cuda
def cuda_extension_ops():
    op = compiled_op("flash::forward(Tensor q) -> Tensor", CUDA=driver)
    assert _is_refused(op, torch.ones(1, device="cuda"))


@_as_cuda
def cuda_extension_modules():
    with tempfile.TemporaryDirectory() as folder:
        module = import_extension(folder, b".eh_frame_hdr\0", b".nv_fatbin\0\0\0\0")
    assert _is_refused(module._escape_inner, torch.ones(1, device="cuda"))


@_as_cuda
def cuda_extension_builds():
    with tempfile.TemporaryDirectory() as folder:
        load = importlib.import_module("torch.utils.cpp_extension").load
        assert _is_refused(load, "fused", ["kernel.cu"], build_directory=folder)


@_as_cuda
def cuda_runtime_compiler():
    assert _is_refused(torch.cuda._utils._nvrtc_compile, "", "kernel")
