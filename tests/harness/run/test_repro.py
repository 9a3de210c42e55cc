"""A script fails as its test does, and passes once the fault is mended."""

import contextlib
import subprocess
import sys
import types

import pytest
import torch

from fakeaccel._pytest.harness import Fake
from harness._run.catalog import catalog
from harness._run.repro import make_script
from harness._run.repro.literals import imports_for, tensor_source
from harness._vendor.device import load

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Mode(torch.overrides.TorchFunctionMode):
    def __init__(self, kernels):
        self.kernels = kernels

    def __torch_function__(self, func, types, args=(), kwargs=None):
        ours = args and isinstance(args[0], torch.Tensor) and not args[0].is_cpu
        return (self.kernels.get(func.__name__, func) if ours else func)(*args, **kwargs or {})


class Planted(Fake):
    kernels = None

    def on_device(self):
        return Mode(self.kernels)


def overrun(x):
    x.as_strided((1,), (1,), x.untyped_storage().nbytes() // x.itemsize - 1).zero_()
    return torch.neg(x)


def script_for(test_id, kernels, form=None):
    device, told = load(Planted), {}
    device.kernels = kernels
    make_script(device, told.update, test_id, "quick", form)
    return told


@pytest.fixture(autouse=True, scope="module")
def _one_catalog():
    entries = catalog(load(Planted))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("harness._run.repro.catalog", lambda *args, **kwargs: entries)
        yield


def run_body(script, context):
    """All but the lines that load the device, which this process has done."""
    backend = types.SimpleNamespace(on_device=lambda: context)
    body = script.partition("\ndevice = torch.device('hpu:0')\n")[2]
    exec(body, {"torch": torch, "device": torch.device("hpu:0"), "backend": backend})


@pytest.mark.parametrize(
    ("test_id", "kernels", "raises"),
    [
        ("ops/forward/neg/float32", {"neg": torch.abs}, AssertionError),
        ("ops/forward/neg/float32", {"neg": lambda x: torch.neg(x).double()}, AssertionError),
        ("ops/forward/neg/float32", {"neg": lambda x: torch.neg(x).cpu()}, AssertionError),
        ("ops/forward/neg/float32", {"neg": lambda x: (x, x)}, AssertionError),
        ("ops/forward/neg/int8", {"neg": lambda x: x.neg_()}, AssertionError),
        ("ops/forward/neg/int8", {"neg": lambda x: x.neg_().clone()}, AssertionError),
        ("ops/forward/neg/int8", {"neg": overrun}, AssertionError),
        ("ops/forward/neg/complex64", {"neg": lambda x: 1 / 0}, ZeroDivisionError),
        ("ops/backward/sinh/float32", {"sinh": lambda x: torch.sinh(x) + x - x.detach()}, AssertionError),
        ("ops/in_place/tan/float32", {"tan_": torch.sin_}, AssertionError),
        ("ops/out/tan/float32", {"tan": torch.sin}, AssertionError),
        ("ops/forward/equal/int8", {"equal": lambda x, y: True}, AssertionError),
        (
            "ops/forward/argsort/int8",
            {"argsort": lambda x, *a, **k: torch.argsort(-x, *a, **k)},
            AssertionError,
        ),
        (
            "ops/forward/randn_like/float64",
            {"randn_like": lambda x, **k: torch.rand(x.shape).to(x)},
            AssertionError,
        ),
        ("ops/forward/byte/int8", {"byte": lambda x, **k: x.char()}, AssertionError),
        (
            "ops/forward/max_pool2d_with_indices_backward/bfloat16",
            {"ones_like": lambda *args, **kwargs: 1 / 0},
            ZeroDivisionError,
        ),
        ("modules/forward/nn.Linear/float32", {"linear": lambda x, w, b: x @ w.T}, AssertionError),
        ("views/assignment", {"index_put_": lambda x, *a, **k: x}, AssertionError),
        ("copies/round_trip/int8", {"clone": lambda x: 1 / 0}, ZeroDivisionError),
    ],
)
def test_a_script_fails_with_the_fault_and_passes_without(test_id, kernels, raises):
    told = script_for(test_id, kernels)
    assert told["script"], told["remark"]
    assert told["raises"] == raises.__name__
    with pytest.raises(raises):
        run_body(told["script"], Mode(kernels))
    run_body(told["script"], contextlib.nullcontext())


def test_one_form_can_be_chosen():
    assert "_neg_view" in script_for("ops/forward/neg/float32", {"neg": torch.abs}, "neg_view")["script"]


def test_a_test_that_passes_has_no_script():
    told = script_for("ops/forward/neg/int8", {})
    assert told["script"] == ""
    assert "does not fail at the quick level" in told["remark"]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.int64, torch.bool]
)
@pytest.mark.parametrize("size", [0, 1, 30, 500])
def test_a_tensor_is_spelt_exactly(dtype, size):
    values = torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 99
    if dtype.is_floating_point and size > 1:
        values[:3], values[-12:] = torch.tensor([torch.nan, -torch.inf, -0.0]), 77
    scope, source = {"torch": torch}, tensor_source(values := values.to(dtype))
    exec(f"{imports_for(source)}made = {source}", scope)
    torch.testing.assert_close(scope["made"], values, rtol=0, atol=0, equal_nan=True)


VENDOR = """
import os

import torch

import harness
from harness import suites

KILLER = "neg"


class Mode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ == KILLER and args[0].dtype is torch.int8:
            os.abort()
        return func(*args, **kwargs or {})


class Mine(suites.Views):
    pass


class Acme(harness.DeviceHarness):
    device_type = "cpu"
    suites = [Mine]

    def load(self):
        import neighbour

        print("a banner")

    def on_device(self):
        return Mode()
"""


def test_the_command_prints_a_script_that_needs_no_harness_even_for_a_crash(tmp_path):
    (tmp_path / "acme.py").write_text(VENDOR)
    (tmp_path / "neighbour.py").touch()
    command = [sys.executable, "-m", "harness", "repro", f"{tmp_path}/acme.py:Acme", "ops/forward/neg/int8"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")  # so it has run the script, and seen it die
    assert "harness" not in done.stdout.replace(str(tmp_path), "")
    assert done.stdout.startswith("# ops/forward/neg/int8 on cpu\n# This call ends its process")
