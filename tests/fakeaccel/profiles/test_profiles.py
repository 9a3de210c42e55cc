import pickle

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn

import fakeaccel
from fakeaccel import Profile, UnsupportedError

FLOAT64 = {
    "move": lambda x: torch.ones(2, dtype=torch.float64).to(x.device),
    "cast": lambda x: x.double(),
    "factory": lambda x: torch.zeros(2, dtype=torch.float64, device=x.device),
    "no elements": lambda x: torch.empty(0, dtype=torch.float64, device=x.device),
    "result": lambda x: x.sum(dtype=torch.float64),
    "view": lambda x: x.view(torch.float64) + 1,
    "module": lambda x: nn.Linear(2, 2).double().to(x.device),
}


@pytest.mark.parametrize("make", FLOAT64.values(), ids=FLOAT64)
def test_mps_has_no_float64(device, make):
    x = torch.ones(2, device=device)
    with fakeaccel.configure(profile="mps"), pytest.raises(UnsupportedError, match="no float64"):
        make(x)
    make(x)


def test_what_works_on_mps_works_under_its_profile(device):
    with fakeaccel.configure(profile="mps"):
        x = torch.tensor([0.5, 1.5], dtype=torch.float64).to(device, torch.float32).requires_grad_()
        assert (x * torch.tensor(2.0, dtype=torch.float64)).tolist() == [1, 3]
        assert x.to("cpu", torch.float64).tolist() == [0.5, 1.5]
        assert repr(x.detach()) == "tensor([0.5000, 1.5000], device='hpu:0')"
        with pytest.raises(AssertionError, match="not close"):
            torch.testing.assert_close(x, x + 1)
        scaler, optimizer = torch.amp.GradScaler(device), torch.optim.SGD([x], lr=0.5)
        scaler.scale(x.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert x.tolist() == [0, 1]


def test_message_names_the_profile_and_the_line(device, message):
    with fakeaccel.configure(profile="mps"), pytest.raises(UnsupportedError) as caught:
        torch.ones(2, device=device).double()
    assert_expected_inline(
        message(caught),
        """\
hpu:0 has no float64 under the 'mps' profile.
  at test_profiles.py:L  torch.ones(2, device=device).double()
Convert to another dtype on the host, before the move.""",
    )


@pytest.mark.parametrize(
    "dtype", [torch.complex64, torch.complex128, torch.uint16, torch.uint32, torch.uint64]
)
def test_gaudi2_lacks_complex_and_wide_unsigned_dtypes(device, dtype):
    with fakeaccel.configure(profile="gaudi2"), pytest.raises(UnsupportedError):
        torch.zeros(2, dtype=dtype).to(device)


def test_gaudi2_holds_float64_as_float32(device):
    exact = torch.tensor([0.1, 1 + 1e-12], dtype=torch.float64)
    with fakeaccel.configure(profile="gaudi2"):
        moved = exact.to(device)
        assert moved.dtype is torch.float64
        assert torch.equal(moved.cpu(), exact.float().double())
        assert (moved[1] + 1e-12).item() == moved[1].add_(1e-12).item() == 1
        assert (
            torch.linspace(0, 0.1, 2, dtype=torch.float64, device=device)[1].item() == exact.float()[0].item()
        )
    assert exact.tolist() == [0.1, 1 + 1e-12]


MATMULS = {
    "matrix": lambda x: x @ x,
    "batch": lambda x: x[None] @ x[None],
    "vector": lambda x: x @ x[0],
    "dot": lambda x: x[0] @ x[0],
    "linear": lambda x: nn.functional.linear(x, x, x[0]),
    "einsum": lambda x: torch.einsum("ij,jk", x, x),
    "in place": lambda x: x.clone().addmm_(x, x),
}


@pytest.mark.parametrize("multiply", MATMULS.values(), ids=MATMULS)
def test_cuda_multiplies_no_integer_matrices(device, multiply):
    x = torch.arange(4).view(2, 2)
    with fakeaccel.configure(profile="cuda"):
        with pytest.raises(UnsupportedError, match="for int64"):
            multiply(x.to(device))
        assert multiply(x.to(device).float()).tolist() == multiply(x).tolist()
        assert (x.to(device) * x.to(device)).tolist() == (x * x).tolist()


OPS = {
    "cumsum": lambda x: x.cumsum_(0),
    "nonzero": lambda x: x.nonzero(),
    "convolution": lambda x: nn.functional.conv1d(x[None], x[None, None]),
    "softmax": lambda x: x.softmax(0),
}


@pytest.mark.parametrize("op", OPS)
def test_a_profile_of_ones_own_lacks_what_it_says(device, op):
    profile = Profile("acme", memory=2**30, missing_ops=[op], missing_dtypes=["bfloat16"])
    x = torch.ones(2, device=device)
    with fakeaccel.configure(profile=profile):
        assert torch.hpu.mem_get_info()[1] == 2**30
        with pytest.raises(UnsupportedError, match=f"no `_?{op}_?` under the 'acme' profile"):
            OPS[op](x)
        with pytest.raises(UnsupportedError, match="no bfloat16"):
            x.bfloat16()
        assert (x + 1).tolist() == [2, 2]


def test_names_and_objects_make_the_same_profile():
    by_name = Profile("a", missing_dtypes=["half"], missing_ops=["aten::add"], missing_reductions=["avg"])
    by_object = Profile(
        "a",
        missing_dtypes={torch.float16},
        missing_ops={torch.ops.aten.add.Tensor},
        missing_reductions=[dist.ReduceOp.AVG],
    )
    assert len({by_name, by_object, pickle.loads(pickle.dumps(by_name))}) == 1


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"name": ""}, "name must be a word"),
        ({"memory": -1}, "whole number of bytes"),
        ({"shared_devices": "yes"}, "True or False"),
        ({"missing_dtypes": ["float65"]}, "choose from .*float64"),
        ({"missing_dtypes": "float64"}, "must be a set or a list"),
        ({"missing_ops": ["nonzer"]}, "the nearest are nonzero"),
        ({"missing_ops": ["matmul"]}, "never reaches a device"),
        ({"missing_ops": ["view"]}, "never reaches a device"),
        ({"missing_ops": [torch.add]}, "given by its name"),
        ({"missing_op_dtypes": ["mm"]}, "must be a dict"),
        ({"missing_reductions": ["MEAN"]}, "choose from SUM, AVG"),
        ({"held_as": {torch.float32: torch.float64}}, "only as a narrower dtype"),
        ({"held_as": {torch.float32: torch.int8}}, "only as a narrower dtype"),
    ],
)
def test_a_wrong_field_is_refused_with_the_choices(fields, words):
    with pytest.raises(ValueError, match=words):
        Profile(**{"name": "acme"} | fields)
