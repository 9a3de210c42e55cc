"""Run with `pytest --fakeaccel-cuda`. Expected values are those of the unquantized layer on the CPU."""

import bitsandbytes
import pytest
import torch

import fakeaccel


@pytest.mark.parametrize("rows", [1, 3], ids=["a vector", "a matrix"])
@pytest.mark.parametrize(
    ("kind", "options", "error"),
    [("Linear4bit", {"quant_type": "nf4"}, 0.15), ("Linear8bitLt", {"has_fp16_weights": False}, 0.02)],
)
def test_a_quantized_layer_is_close_to_the_exact_one(kind, options, error, rows):
    torch.manual_seed(0)
    exact, x = torch.nn.Linear(64, 64), torch.randn(rows, 64)
    layer = getattr(bitsandbytes.nn, kind)(64, 64, **options)
    layer.load_state_dict(exact.state_dict())
    output = layer.cuda()(x.cuda().half())
    assert (layer.weight.element_size(), output.device.type) == (1, "cuda")
    assert (output.cpu() - exact(x)).norm() < error * exact(x).norm()


def step(optimizer):
    weights = torch.ones(400, 400, device="cuda", requires_grad=True)
    weights.sum().backward()
    optimizer([weights], lr=0.25).step()
    return weights.detach().cpu()


def test_an_8_bit_optimizers_first_step_is_the_learning_rate():
    torch.testing.assert_close(step(bitsandbytes.optim.Adam8bit), torch.full((400, 400), 0.75))


def test_a_paged_optimizer_is_refused():
    with pytest.raises(fakeaccel.UnsupportedError, match="bitsandbytes' `cget_managed_ptr`"):
        step(bitsandbytes.optim.PagedAdam8bit)
