"""A misplaced operand is one finding, and the program then computes what it does on the CPU."""

import numpy
import pytest
import torch
import torch.nn.functional as F

import fakeaccel

# Each is given tensors of these shapes. All but one at a time are on the device.
CALLS = {
    "add": (lambda a, b: a + b, (2, 3), (2, 3)),
    "broadcast": (lambda a, b: a * b, (2, 3), (3,)),
    "promotion": (lambda a, b: a.double() / b, (2, 3), (3,)),
    "pow": (lambda a, b: a**b, (3,), (3,)),
    "matmul": (lambda a, b: a @ b, (2, 2, 3), (3, 4)),
    "linear": (F.linear, (2, 3), (4, 3), (4,)),
    "convolution": (F.conv1d, (1, 2, 5), (3, 2, 2), (3,)),
    "cat": (lambda *parts: torch.cat(parts), (2,), (3,), (1,)),
    "stack": (lambda *parts: torch.stack(parts), (2,), (2,)),
    "where": (lambda a, b: torch.where(a > 0.5, a, b), (4,), (4,)),
    "in place": (lambda a, b: a.clone().mul_(b), (3,), (3,)),
    "in place on a view": (lambda a, b: a.clone()[1].add_(b), (2, 3), (3,)),
    "index": (lambda a, b: a[b.argsort()], (4,), (4,)),
    "gather": (lambda a, b: a.gather(0, b.argsort()), (4,), (4,)),
    "embedding": (lambda a, b: F.embedding(b.argsort(), a), (4, 2), (4,)),
    "loss": (F.mse_loss, (3,), (3,)),
    "cross entropy": (lambda a, b: F.cross_entropy(a, b.argsort()), (3, 3), (3,)),
    "layer norm": (lambda a, b, c: F.layer_norm(a, (3,), b, c), (2, 3), (3,), (3,)),
    "einsum": (lambda a, b: torch.einsum("ij,jk->ik", a, b), (2, 3), (3, 2)),
    "inner": (torch.inner, (3,), (3,)),
    "block_diag": (torch.block_diag, (2, 2), (1, 1)),
    "attention": (F.scaled_dot_product_attention, (1, 1, 2, 4), (1, 1, 2, 4), (1, 1, 2, 4)),
    "stft": (lambda a, b: torch.stft(a, 4, window=b, return_complex=True).abs(), (8,), (4,)),
    "quantile": (torch.quantile, (4,), (2,)),
    "cholesky_solve": (torch.cholesky_solve, (2, 1), (2, 2)),
    "foreach": (lambda a, b: torch._foreach_mul([a], [b])[0], (3,), (3,)),
}
CASES = [
    (name, stray)
    for name, (_, *shapes) in CALLS.items()
    for stray in range(len(shapes))
    if (name, stray) != ("index", 1)  # indices may be on the CPU
]


def outcome(name, devices):
    function, *shapes = CALLS[name]
    torch.manual_seed(0)
    leaves = [
        torch.rand(shape).to(each).requires_grad_() for shape, each in zip(shapes, devices, strict=False)
    ]
    result = function(*leaves)
    result.square().sum().backward()
    assert all(
        each.grad is None or (each.grad.device, type(each.grad)) == (each.device, torch.Tensor)
        for each in leaves
    )
    return [result.detach().cpu(), *(each.grad.cpu() for each in leaves if each.grad is not None)]


@pytest.mark.parametrize("elsewhere", ["cpu", "{}:1"])
@pytest.mark.parametrize(("name", "stray"), CASES)
def test_values_and_gradients_are_those_of_the_cpu(device, name, stray, elsewhere):
    devices = [elsewhere.format(device) if at == stray else device for at in range(3)]
    with fakeaccel.collect() as found:
        actual = outcome(name, devices)
    torch.testing.assert_close(actual, outcome(name, ["cpu"] * 3))
    assert [each.kind for each in found.findings] == ["placement"], found


def test_a_gradient_of_a_gradient(device):
    def second_order(device):
        x, weight = (
            torch.arange(3.0, device=device).requires_grad_(),
            torch.full((3,), 2.0, requires_grad=True),
        )
        first = torch.autograd.grad((x * weight).pow(3).sum(), (x, weight), create_graph=True)
        return [
            each.cpu() for each in torch.autograd.grad(first[0].sum().cpu() + first[1].sum(), (x, weight))
        ]

    with fakeaccel.collect() as found:
        torch.testing.assert_close(second_order(device), second_order("cpu"))
    assert [each.count for each in found.findings] == [1]


def test_backward_works_after_the_block_has_ended(device):
    weight = torch.ones(2, requires_grad=True)
    with fakeaccel.allow("placement"):
        loss = (torch.full((2,), 3.0, device=device) * weight).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert weight.grad.tolist() == [6, 6]


def test_a_model_that_was_never_moved_trains_as_on_the_cpu(device):
    def train(device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        recurrent = torch.nn.LSTM(4, 2)
        optimizer = torch.optim.SGD([*model.parameters(), *recurrent.parameters()], lr=0.1)
        for _ in range(2):
            recurrent(model(torch.rand(5, 3).to(device)))[0].sum().backward()
            optimizer.step()
        return model.state_dict(), recurrent.state_dict()

    with fakeaccel.collect() as found:
        torch.testing.assert_close(train(device), train("cpu"))
    assert len(found.findings) == 1, found


def test_a_written_tensor_stays_where_it_is(device):
    total, out, table = torch.ones(2), torch.empty(0), torch.zeros(3)
    with fakeaccel.collect():
        assert total.add_(torch.ones(2, device=device)) is total
        torch.neg(torch.ones(2, device=device), out=out)
        table[torch.tensor([1], device=device)] = torch.tensor([5.0], device=device)
    assert [(each.is_cpu, each.tolist()) for each in (total, out, table)] == [
        (True, [2, 2]),
        (True, [-1, -1]),
        (True, [0, 5, 0]),
    ]


def test_a_generator_on_the_other_side_gives_its_own_numbers(device):
    with fakeaccel.collect() as found:
        on_device = torch.rand(3, device=device, generator=torch.Generator().manual_seed(1))
    assert on_device.tolist() == torch.rand(3, generator=torch.Generator().manual_seed(1)).tolist()
    assert [each.kind for each in found.findings] == ["placement"]


def test_the_move_is_not_a_sync_of_the_programs(device):
    weight = torch.ones(2, requires_grad=True)
    with fakeaccel.collect() as found, fakeaccel.forbid_sync():
        (torch.ones(2, device=device) * weight).sum().backward()
    assert [each.kind for each in found.findings] == ["placement"]


def test_a_mistake_in_backward_alone_is_still_found(device):
    x = torch.ones(2, device=device, requires_grad=True)
    x.register_hook(lambda gradient: gradient * torch.ones(2))
    with fakeaccel.collect() as found:
        (x * torch.ones(2)).sum().backward()
    assert [each.source[:6] for each in found.findings] == ["(x * t", "x.regi"]


def test_numpy_gets_a_copy_on_the_host(device):
    with pytest.raises(TypeError) as caught:
        torch.ones(2, device=device).numpy()
    with fakeaccel.collect() as found:
        assert numpy.sum(torch.ones(2, device=device).__array__()) == 2
    assert [each.kind for each in (caught.value.finding, *found.findings)] == ["placement"] * 2


def test_lengths_are_fetched(device):
    padded = torch.arange(4.0, device=device).view(2, 2).requires_grad_()
    with fakeaccel.collect() as found:
        packed = torch.nn.utils.rnn.pack_padded_sequence(padded, torch.tensor([2, 1], device=device))
        packed.data.sum().backward()
    assert (packed.data.tolist(), padded.grad.tolist()) == ([0, 1, 2], [[1, 1], [1, 0]])
    assert [each.kind for each in found.findings] == ["placement"]


@pytest.mark.parametrize(
    "layer", [torch.nn.Linear(3, 3), torch.nn.Conv1d(2, 2, 2, bias=False)], ids=["linear", "convolution"]
)
def test_a_moved_operand_gets_the_dtype_of_autocast(device, layer):
    def step(device):
        x = torch.arange(6.0, device=device).view(2, 3).requires_grad_()
        with torch.autocast(device, torch.bfloat16):
            y = layer(x)
        return y, torch.autograd.grad(y.sum(), (x, *layer.parameters()))

    with fakeaccel.collect() as found:
        torch.testing.assert_close(step(device), step("cpu"), check_device=False)
    assert len(found.findings) == 1


def test_a_sparse_gradient_goes_back_too(device):
    table = torch.nn.Embedding(3, 1, sparse=True)
    with fakeaccel.allow("placement"):
        table(torch.tensor([1], device=device)).mul(2).sum().backward()
    assert table.weight.grad.to_dense().tolist() == [[0], [2], [0]]
