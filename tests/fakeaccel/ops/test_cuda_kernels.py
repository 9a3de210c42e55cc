"""Calls that CUDA computes and CPU's kernel refuses."""

import operator

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fakeaccel

DIVISIONS = {
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "fmod": torch.fmod,
    "truncating": lambda a, b: a.div(b, rounding_mode="trunc"),
    "in place": lambda a, b: a.clone().floor_divide_(b),
    "out": lambda a, b: torch.remainder(a, b, out=a.new_empty(0)),
    "of a number": lambda a, b: 7 // b,
}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("divide", DIVISIONS.values(), ids=DIVISIONS)
def test_zero_divisors_leave_the_other_quotients_right(device, divide, dtype):
    totals, counts = torch.tensor([[9, 5, 7], [8, 3, 100]], dtype=dtype), torch.tensor([2, 0, 4], dtype=dtype)
    on_device = counts.to(device)
    result = torch.where(on_device != 0, divide(totals.to(device), on_device), 0)
    torch.testing.assert_close(result.cpu(), torch.where(counts != 0, divide(totals, counts.clamp(min=1)), 0))
    assert on_device.tolist() == [2, 0, 4]


def test_true_division_of_integers_by_zero_is_infinite(device):
    ones, zeros = torch.ones(1, dtype=torch.int64, device=device), torch.tensor([0], device=device)
    assert ones.div(zeros, rounding_mode=None).item() == (ones.float() // zeros).item() == torch.inf


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_batch_norm_takes_float32_statistics_with_16_bit_weights(device, dtype, training):
    torch.manual_seed(0)
    values = [torch.rand(shape).to(dtype) for shape in ((5, 4), 4, 4)]

    def run(device, compute):
        leaves = [each.to(device, compute).requires_grad_() for each in values]
        mean, variance = torch.full((4,), 0.25, device=device), torch.ones(4, device=device)
        output = F.batch_norm(leaves[0], mean, variance, *leaves[1:], training)
        results = output, *torch.autograd.grad(output, leaves, leaves[0].detach())
        assert {each.dtype for each in results} == {compute}
        return [each.to("cpu", dtype) for each in results], [mean.cpu(), variance.cpu()]

    torch.testing.assert_close(run(device, dtype), run("cpu", torch.float32))


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_sparse_embedding_bag_has_cpus_gradient(device, mode):
    def gradient(device):
        table = torch.ones(4, 3, device=device, requires_grad=True)
        F.embedding_bag(
            torch.tensor([[0, 2], [2, 3]], device=device), table, mode=mode, sparse=True
        ).sum().backward()
        return table.grad.cpu()

    torch.testing.assert_close(gradient(device), gradient("cpu"))


@pytest.mark.parametrize(("source", "target"), [("cpu", "hpu"), ("hpu", "cpu"), ("hpu:0", "hpu:1")])
def test_a_module_moves_with_its_sparse_gradient(source, target):
    table = nn.Embedding(3, 2, sparse=True, device=source)
    table(torch.tensor([1], device=source)).sum().backward()
    table.to(target)
    assert table.weight.grad.device == torch.empty(0, device=target).device
    assert table.weight.grad.to_dense().tolist() == [[0, 0], [1, 1], [0, 0]]


@pytest.mark.parametrize(("source", "target"), [("cpu", "hpu"), ("hpu", "cpu")])
def test_an_optimizer_still_trains_a_sparse_parameter_after_a_move(source, target):
    graph = nn.ParameterList([torch.eye(2, device=source).to_sparse()])
    optimizer = torch.optim.SGD(graph.parameters(), lr=0.5)
    graph.to(target)
    torch.sparse.sum(graph[0]).backward()
    optimizer.step()
    assert (graph[0].device.type, graph[0].to_dense().tolist()) == (target, [[0.5, 0], [0, 0.5]])


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_the_indices_of_a_sparse_matrix_are_not_taken_for_an_integer_product(device, layout):
    dense = torch.tensor([[0.0, 2.0], [3.0, 0.0]], device=device)
    with fakeaccel.configure(profile="cuda"):
        assert (dense.to_sparse(layout=layout) @ dense).tolist() == [[6, 0], [0, 6]]


@pytest.mark.parametrize("additive", [False, True])
def test_attention_applies_both_a_mask_and_is_causal(device, additive):
    query = torch.zeros(1, 1, 4, 8, device=device)  # so each row is the mean of the values that it may see
    value = query + torch.tensor([[0], [8], [2], [4]], device=device)
    mask = torch.tensor([[True, False, True, True]], device=device)
    if additive:
        mask = torch.where(mask, 0, -torch.inf)
    output = F.scaled_dot_product_attention(query, query, value, mask, is_causal=True)
    assert output[0, 0, :, 0].tolist() == pytest.approx([0, 0, 1, 2])
    with sdpa_kernel(SDPBackend.MATH), pytest.raises(RuntimeError, match="Explicit attn_mask"):
        F.scaled_dot_product_attention(query, query, value, mask, is_causal=True)


def test_the_order_of_sparse_indices_is_checked(device):
    def make(indices):
        options = {"device": device, "is_coalesced": True, "check_invariants": True}
        return torch.sparse_coo_tensor(indices, [1.0, 2.0], (2, 2), **options)

    assert make([[0, 1], [1, 0]]).to_dense().tolist() == [[0, 1], [2, 0]]
    with pytest.raises(RuntimeError, match="uncoalesced"):
        make([[1, 0], [1, 0]])
