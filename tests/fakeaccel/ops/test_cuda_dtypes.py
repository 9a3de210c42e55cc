"""The dtypes that only CUDA's kernel for an op takes."""

import pytest
import torch
from torch.nn import functional as F

import fakeaccel
from tests.fakeaccel.ops import databases
from tests.fakeaccel.ops.mirror import mirror, tensors_in

WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.bool: torch.uint8}
WIDER |= dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), torch.float64)
# These raise UnsupportedError, or are left out of CPU's list only for their rounding.
LEFT = ("fft.", "stft", "sparse.", "round.", "polygamma.")
CASES = [
    pytest.param(op, dtype, id=f"{name}-{dtype}")
    for name, op in databases.OPS.items()
    for dtype in WIDER
    if dtype in set(op.dtypesIfCUDA) - set(op.dtypes) and not name.startswith(("_foreach", *LEFT))
]


def converted(tree, old, new):
    def convert(value):
        return value.to(new) if torch.is_tensor(value) and value.dtype is old else value

    return torch.utils._pytree.tree_map(convert, tree)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("op", "dtype"), CASES)
def test_it_gives_what_cpu_does_in_a_wider_dtype(device, op, dtype):
    samples = databases.spread(op.sample_inputs(device, dtype, requires_grad=dtype.is_floating_point), 6)
    assert samples
    for sample in samples:
        if sample.kwargs.get("training"):  # it would draw
            continue
        arguments = sample.input, sample.args, sample.kwargs
        on_cpu = mirror(arguments, "cpu")
        first, args, kwargs = converted(on_cpu, dtype, WIDER[dtype])
        expected = converted(op(first, *args, **kwargs), WIDER[dtype], dtype)
        actual = op(sample.input, *sample.args, **sample.kwargs)
        torch.testing.assert_close(actual.cpu(), expected)
        if actual.requires_grad:
            gradients = databases.gradients_of(actual, arguments), databases.gradients_of(expected, on_cpu)
            torch.testing.assert_close(*map(tensors_in, gradients), check_device=False)


IN_COMPLEX32 = [
    name
    for name, op in databases.OPS.items()
    if torch.complex32 in set(op.dtypesIfCUDA) - set(op.dtypes)
    and not name.startswith(("_foreach", "nan", "nn.functional.conv", *LEFT))
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", IN_COMPLEX32)
def test_complex32_gives_cpus_complex64_rounded(device, name):
    op = databases.OPS[name]
    for sample in databases.spread(op.sample_inputs(device, torch.complex32), 4):
        on_cpu = mirror((sample.input, sample.args, sample.kwargs), "cpu")
        first, args, kwargs = converted(on_cpu, torch.complex32, torch.complex64)
        expected = converted(op(first, *args, **kwargs), torch.complex64, torch.complex32)
        actual = op(sample.input, *sample.args, **sample.kwargs)
        expected = converted(expected, torch.float32, torch.float16)
        torch.testing.assert_close(actual.cpu(), expected, equal_nan=True)  # a power may overflow


def test_integers_are_counted_into_an_integer_histogram(device):
    experts = torch.tensor([0, 3, 3, 1], dtype=torch.int32, device=device)
    with fakeaccel.configure(profile="mps"):  # the float64 that it is computed in is not the device's
        counts = torch.histc(experts, bins=4, min=0, max=3)
    assert (counts.dtype, counts.tolist()) == (torch.int32, [1, 1, 0, 2])


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("length", [0, 1, 2, 5])
def test_an_out_tensor_is_resized_and_filled(device, length):
    out = torch.zeros(length, dtype=torch.int64, device=device)
    assert torch.histc(torch.tensor([0, 1, 1], device=device), 2, 0, 1, out=out) is out
    assert out.tolist() == [1, 2]


def test_an_argument_that_the_kernel_writes_gets_its_values(device):
    inputs = torch.full((64,), -1.0, dtype=torch.float16, device=device, requires_grad=True)
    outputs = F.rrelu(inputs, 0.25, 0.5, training=True)
    outputs.sum().backward()  # it reads the slopes that forward left in its `noise`
    assert torch.equal(inputs.grad, -outputs)
    assert 0.25 <= inputs.grad.min() < inputs.grad.max() <= 0.5


def test_nansum_of_complex_numbers_skips_those_with_a_nan_part(device):
    values = torch.tensor([[1 + 2j, complex(3, torch.nan)], [3j, 5]], device=device)
    assert (values.nansum().item(), values.nansum(1).tolist()) == (6 + 5j, [1 + 2j, 5 + 3j])
    assert values.nanmean(1).tolist() == [1 + 2j, 2.5 + 1.5j]
