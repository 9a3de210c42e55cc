import pytest
import torch
from torch.utils import cpp_extension

import fakeaccel
from tests.fakeaccel.compiled_code import compiled_op, driver, import_extension


@pytest.mark.parametrize("kernels", [{"CUDA": driver}, {}], ids=["built with CUDA", "built without"])
def test_an_op_runs_its_cpu_kernel(kernels):
    op = compiled_op(f"vision::double{len(kernels)}(Tensor x) -> Tensor", CPU=lambda x: x * 2, **kernels)
    result = op(torch.ones(2, device="cuda:1"))
    assert (result.device, result.tolist()) == (torch.device("cuda:1"), [2, 2])


def test_the_race_check_sees_what_such_an_op_writes():
    def clear(x):
        x.zero_()

    op = compiled_op("vision::clear(Tensor(a!) x) -> ()", CPU=clear, CUDA=driver)
    x = torch.ones(2, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        op(x)
    with pytest.raises(fakeaccel.StreamRaceError, match="`clear`"):
        x + 1


def test_an_op_without_a_cpu_kernel_runs_its_composite():
    op = compiled_op(
        "fused::next(Tensor x) -> Tensor", CUDA=driver, CompositeExplicitAutograd=lambda x: x + 1
    )
    assert op(torch.ones(1, device="cuda")).item() == 2


def test_an_op_with_only_a_cuda_kernel_is_named():
    op = compiled_op("flash::forward(Tensor q) -> Tensor", CUDA=driver)
    with pytest.raises(
        fakeaccel.UnsupportedError, match="'flash::forward': its kernel is compiled CUDA code"
    ):
        op(torch.ones(1, device="cuda"))


def test_kernels_in_python_are_left_alone():
    @torch.library.custom_op("mine::place", mutates_args=(), device_types="cpu")
    def place(x: torch.Tensor) -> torch.Tensor:
        return x * 0

    with pytest.raises(NotImplementedError):
        place(torch.ones(1, device="cuda"))
    place.register_kernel("cuda")(lambda x: x * 7)
    compiled_op("mine::other(Tensor x) -> Tensor", CUDA=driver)
    assert place(torch.ones(1, device="cuda")).item() == 7


def test_an_extension_module_with_gpu_code_serves_only_the_cpu(tmp_path):
    module = import_extension(tmp_path, b".eh_frame_hdr\0", b".nv_fatbin\0\0\0\0")
    assert module._escape_inner("<") == "&lt;"
    with pytest.raises(fakeaccel.UnsupportedError, match=r"_speedups\._escape_inner .* compiled CUDA code"):
        module._escape_inner([torch.ones(1, device="cuda")])


def test_an_extension_module_that_lacks_nvidias_libraries_is_named_in_an_import_error(tmp_path):
    with pytest.raises(fakeaccel.UnsupportedError, match=r"_speedups .* compiled CUDA code") as caught:
        import_extension(tmp_path, b"libpthread.so.0\0", b"libcudart.so.99\0")
    assert isinstance(caught.value, ImportError)


def test_building_a_cuda_extension_is_refused(tmp_path):
    with pytest.raises(fakeaccel.UnsupportedError, match="The CUDA extension 'fused'"):
        cpp_extension.load_inline(
            "fused", "", cuda_sources="__global__ void f() {}", build_directory=tmp_path
        )
    with pytest.raises(fakeaccel.UnsupportedError, match="The CUDA extension 'fused'"):
        cpp_extension.load("fused", ["binding.cpp", "kernel.cu"], build_directory=tmp_path)


def test_a_jiterator_kernel_is_named():
    function = torch.cuda.jiterator._create_jit_fn("template <typename T> T twice(T x) { return x + x; }")
    with pytest.raises(fakeaccel.UnsupportedError, match="The jiterator kernel `twice`"):
        function(torch.ones(1, device="cuda"))
