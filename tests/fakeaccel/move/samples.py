"""A package, and suites that were written for the CPU. Each bug's line ends in `# bug`."""

PACKAGE = """
import numpy as np
import torch
from torch import nn

TABLE = torch.arange(3.0)


def double(x):
    return x * 2 + torch.zeros(x.shape, device=x.device)


def add(x, y):
    return x.float() + y.float() + torch.zeros(1, device=y.device)


def fill(x):
    x.fill_(1)


def grid(size, device="cpu"):
    return torch.arange(float(size), device=device)


def identity(size):
    return torch.eye(size)


def noisy(x, generator=None):
    return x + torch.randn(x.shape, generator=generator, device=x.device)


def noisy_like(x):
    return torch.rand_like(x)


def packed(x, lengths):
    return nn.utils.rnn.pack_padded_sequence(x, lengths).data


def to_host(x):
    return x.cpu()


class Scale(nn.Module):
    def __init__(self, factor=2.0):
        super().__init__()
        if factor <= 0:
            raise ValueError("factor")
        self.register_buffer("factor", torch.tensor([factor]))
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        return self.linear(x) * self.factor


class MovesItsOwn(nn.Module):
    def __init__(self, fail=False):
        super().__init__()
        if fail:
            raise ValueError("asked to")
        self.offset = torch.ones(3)

    def to(self, *args):
        self.offset = self.offset.to(*args)
        return super().to(*args)

    def forward(self, x):
        return x + self.offset


class Holder:
    def __init__(self):
        self.model = Scale()


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = torch.ones(2, 3) * 2

    def __getitem__(self, index):
        return self.rows[index] + 1


class Weighted(nn.Linear):
    def __init__(self, weights):
        super().__init__(3, 3)
        with torch.no_grad():
            self.weight.mul_(weights)


def build():
    return nn.Sequential(Scale(), Scale()), "label"


def forgets_device(x):
    return x + torch.ones(3)  # bug


def forgets_in_a_default(x, mask=None):
    if mask is None:
        mask = torch.ones(3)
    return x * mask  # bug


def forgets_in_a_helper(x):
    return x @ identity(3)  # bug


def forgets_numpy(x):
    return x + torch.from_numpy(np.ones(3))  # bug


def forgets_legacy(x):
    return x + torch.FloatTensor([1, 2, 3])  # bug


def forgets_constant(x):
    return x + TABLE  # bug


def forgets_layer(x):
    return nn.Linear(3, 3)(x)  # bug


def forgets_generator(x):
    return torch.randn(3, generator=torch.Generator(), device=x.device)  # bug


def hard_codes(x):
    return x + torch.ones(3, device="cpu")  # bug


class Unregistered(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = torch.ones(3)

    def forward(self, x):
        return x + self.offset  # bug


class PlainObject:
    def __init__(self):
        self.offset = torch.ones(3) * 2

    def __call__(self, x):
        return x + self.offset  # bug


class MovesHalf(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = torch.ones(3)

    def to(self, device):
        self.offset = torch.ones(3, device=device) + torch.ones(3)  # bug

    def forward(self, x):
        return x + self.offset


class PlainList(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(3, 3)]

    def forward(self, x):
        return self.layers[0](x)  # bug
"""

CORRECT = """
import copy, io, os, pickle, threading, unittest

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import package
from tests import helpers

WHERE = os.environ["WHERE"]
SHARED = torch.ones(3)


@pytest.fixture(params=["cpu", torch.device("cpu")])
def device(request):
    return request.param


@pytest.mark.parametrize("made", [
    lambda: SHARED, helpers.sample, lambda: torch.tensor(1), lambda: torch.as_tensor(np.ones(2)),
    lambda: torch.from_numpy(np.ones(2)), lambda: torch.Tensor([1, 2]), lambda: torch.LongTensor([1]),
    lambda: torch.ones(2).type(torch.DoubleTensor), lambda: torch.randperm(3), lambda: torch.eye(2).to_sparse(),
    lambda: torch.sparse_coo_tensor([[0]], [1.0], check_invariants=True), lambda: torch.hann_window(4),
    lambda: torch.distributions.Normal(0.0, 1.0).sample((2,)), lambda: nn.Parameter(torch.ones(1)),
    lambda: nn.Linear(2, 2).weight, lambda: package.Scale().factor, lambda: package.build()[0][1].factor,
    lambda: package.Holder().model.factor, lambda: package.MovesItsOwn().offset,
])
def test_made_on_the_device(made):
    assert made().device.type == WHERE


def test_a_device_fixture_names_the_device(device):
    assert torch.ones(1, device=device).device.type == package.grid(2, device).device.type == WHERE


def test_a_leaf_stays_a_leaf():
    x = torch.ones(3, requires_grad=True)
    package.double(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
    x.grad = package.grid(3)
    assert x.grad.tolist() == [0, 1, 2]


def test_reading_back():
    result, expected = package.double(torch.ones(3)), np.full(3, 2, np.float32)
    assert (result.numpy() == expected).all() and (np.asarray(result) == expected).all()
    np.testing.assert_allclose(result, expected)
    assert result == pytest.approx(expected) and ((result - expected) == 0).all()
    for other in (torch.full((3,), 2.0), result.cpu(), package.to_host(result)):
        torch.testing.assert_close(result, other)
        assert torch.equal(result, other) and torch.allclose(other, result) and (result == other).all()
        assert (result - other).abs().max() == 0
    assert isinstance(result, torch.FloatTensor) and not isinstance(result, torch.LongTensor)


def test_a_wrong_value_is_still_seen():
    with pytest.raises(AssertionError):
        torch.testing.assert_close(torch.ones(2), torch.zeros(2).cpu())
    with pytest.raises(RuntimeError, match="requires grad"):
        torch.ones(1, requires_grad=True).numpy()


def test_numpy_shares_memory():
    array = np.zeros(4)
    package.fill(torch.from_numpy(array[1:3]))
    assert array.tolist() == [0, 1, 1, 0]
    x = torch.zeros(2)
    x.numpy()[0] = 5
    x.detach().cpu().numpy()[1] = 2
    assert x.apply_(lambda value: value + 1).tolist() == np.from_dlpack(x).tolist() == [6, 3]


def test_the_cpu_by_name_is_no_fault_of_the_package():
    x = torch.ones(3)
    assert torch.ones(1, device="cpu").is_cpu and x.cpu().is_cpu and x.to("cpu").is_cpu
    for other in (x.cpu(), torch.ones(3, device="cpu"), package.identity(3)[0], package.grid(3)):
        assert package.add(x, other).tolist() == [1 + each for each in other.tolist()]
    assert package.Scale().cpu()(x).shape == (3,)


def test_seeded_numbers_are_the_cpus():
    torch.manual_seed(0)
    drawn = torch.rand(2), torch.zeros(2).uniform_(), package.noisy(torch.zeros(2)), nn.Linear(1, 1).bias
    drawn += package.noisy(torch.zeros(2), torch.Generator().manual_seed(1)), nn.Dropout()(torch.ones(8))
    dropped = nn.functional.scaled_dot_product_attention(*[torch.ones(1, 1, 2, 8)] * 3, dropout_p=0.5)
    drawn += (dropped.round(decimals=3),)
    with open(f"numbers-{WHERE}", "w") as file:
        print([each.tolist() for each in drawn], file=file)


def test_an_error_that_the_cpu_raises_too():
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        package.noisy_like(torch.ones(2, dtype=torch.int64))


def test_legacy_spellings():
    class Own(torch.Tensor):
        pass

    assert torch.FloatTensor(SHARED).type() == "torch.FloatTensor"
    assert package.add(Own([1, 2, 3]), SHARED).tolist() == [2, 3, 4]


def test_a_packages_data_and_constructors():
    assert package.add(package.Rows()[0], SHARED).tolist() == [4, 4, 4]
    assert not package.Weighted(torch.zeros(3)).weight.any()


def test_a_module_stays_where_the_test_puts_it():
    assert nn.Linear(1, 1, device="cpu").weight.is_cpu
    assert nn.Sequential(nn.Linear(1, 1).cpu())[0].weight.is_cpu


def test_lengths_made_by_the_test():
    assert package.packed(torch.ones(3, 2), torch.tensor([3, 1])).shape == (4,)


def test_a_constructors_own_error():
    with pytest.raises(ValueError, match="asked to"):
        package.MovesItsOwn(fail=True)


def test_a_subclass_is_moved_when_whole():
    class Own(package.MovesItsOwn):
        def __init__(self):
            super().__init__()
            self.inner = package.Scale()

        def to(self, *args):
            self.inner.to(*args)
            return super().to(*args)

    assert Own()(torch.ones(3)).tolist() == [2, 2, 2]


@pytest.mark.parametrize("workers", [0, 1])
def test_training(workers):
    model = package.Scale()
    optimizer = torch.optim.Adam(model.parameters())
    for (batch,) in DataLoader(TensorDataset(torch.ones(4, 3)), 2, shuffle=True, num_workers=workers):
        model(batch).sum().backward()
        optimizer.step()
    torch.save(model.state_dict(), buffer := io.BytesIO())
    (fresh := package.Scale()).load_state_dict(torch.load(io.BytesIO(buffer.getvalue())))
    loaded = torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu")
    assert package.add(loaded["factor"], SHARED).tolist() == [3, 3, 3]
    for other in (fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(SHARED), model(SHARED))


def test_transforms():
    x = torch.ones(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(package.double, x)
    assert torch.func.grad(lambda x: (x * torch.arange(3.0)).sum())(torch.ones(3)).tolist() == [0, 1, 2]
    assert torch.compile(package.double, backend="eager", fullgraph=True)(SHARED).tolist() == [2, 2, 2]


def test_another_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(SHARED + torch.ones(3)))
    thread.start()
    thread.join()
    assert results[0].tolist() == [2, 2, 2]


class TestInUnittest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.model = package.Scale()

    def test_it(self):
        self.assertEqual(self.model(torch.ones(3)).device.type, WHERE)
"""

BUGGY = """
import pytest
import torch

import package


@pytest.mark.parametrize("name", [name for name in vars(package) if name.startswith(("forgets", "hard"))])
def test_function(name):
    assert getattr(package, name)(torch.ones(3)).shape == (3,)


@pytest.mark.parametrize("name", ["Unregistered", "PlainList", "PlainObject", "MovesHalf"])
def test_module(name):
    assert getattr(package, name)()(torch.ones(3)).shape == (3,)
"""
