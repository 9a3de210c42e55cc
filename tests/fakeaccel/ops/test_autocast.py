import types

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fakeaccel._ops import autocast, library
from tests.hardware import outcomes
from tests.hardware.probes import autocast as probes

LOW = object()
POLICIES = {
    "matmul": (lambda full, low: full @ full, LOW),
    "linear": (lambda full, low: F.linear(full, full, full[0]), LOW),
    "einsum": (lambda full, low: torch.einsum("ij,jk", full, low), LOW),
    "convolution": (lambda full, low: F.conv1d(full[None], full[..., None]), LOW),
    "attention": (lambda full, low: F.scaled_dot_product_attention(*[full[None, None]] * 3), LOW),
    "lstm": (lambda full, low: torch.nn.LSTMCell(2, 2, device=full.device)(full)[0], LOW),
    "exp": (lambda full, low: low.exp(), torch.float32),
    "layer_norm": (lambda full, low: F.layer_norm(low, (2,)), torch.float32),
    "cross_entropy": (lambda full, low: F.cross_entropy(low, full[0].long()), torch.float32),
    "softmax": (lambda full, low: low.softmax(0), torch.float32),
    "sum": (lambda full, low: low.sum(), torch.float32),
    "sum with a dtype": (lambda full, low: low.sum(dtype=low.dtype), LOW),
    "softmax with a dtype": (lambda full, low: low.softmax(0, low.dtype), LOW),
    "norm": (lambda full, low: torch.ops.aten.norm.Scalar(low), torch.float32),
    "norm along": (lambda full, low: torch.ops.aten.norm.ScalarOpt_dim(low, 1, [0]), torch.float32),
    "widest": (lambda full, low: torch.dot(full[0], low[0]), torch.float32),
    "widest of low": (lambda full, low: torch.dot(low[0], low[0]), LOW),
    "unlisted": (lambda full, low: low.relu(), LOW),
    "double": (lambda full, low: full.double() @ full.double(), torch.float64),
    "integer": (lambda full, low: full.long().sum(), torch.int64),
    "cpu": (lambda full, low: full.cpu() @ full.cpu(), torch.float32),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("case", POLICIES)
def test_policy(device, case, dtype):
    call, expected = POLICIES[case]
    full = torch.ones(2, 2, device=device)
    with torch.autocast(device, dtype):
        assert call(full, full.to(dtype)).dtype is (dtype if expected is LOW else expected)


def test_the_ops_are_those_that_torch_lists_for_cuda():
    ours, cudas = (set(library.ops_with_kernel(key)) for key in ("AutocastPrivateUse1", "AutocastCUDA"))
    ours -= set(autocast.FAST_PATHS)
    assert {name for name in ours ^ cudas if "cudnn" not in name and "miopen" not in name} == set()


def test_transformer_layers_in_evaluation_give_the_dtypes_of_training(device):
    layer = torch.nn.TransformerEncoderLayer(8, 2, dropout=0.0, batch_first=True, device=device)
    x = torch.randn(2, 3, 8, device=device).half()
    with torch.no_grad(), torch.autocast(device):
        slow, fast = [(layer.train(mode)(x), layer.self_attn(x, x, x)[0]) for mode in (True, False)]
    torch.testing.assert_close(fast, slow, atol=0.02, rtol=0.02)


def test_binary_cross_entropy_is_refused(device):
    half = torch.full((2,), 0.5, device=device)
    with torch.autocast(device), pytest.raises(RuntimeError, match="unsafe to autocast"):
        F.binary_cross_entropy(half, half)


def test_mixed_low_precisions_are_refused(device):
    x = torch.ones(2, device=device)
    with torch.autocast(device, torch.float16), pytest.raises(RuntimeError, match="Unexpected floating"):
        torch.dot(x.bfloat16(), x)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_a_step_that_overflows(fused):
    weight = torch.nn.Parameter(torch.ones(1, 1, device="hpu:1"))
    optimizer = torch.optim.SGD([weight], lr=0.25, fused=fused)
    scaler, seen = torch.amp.GradScaler("hpu", init_scale=2.0**16), []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("hpu"):
            loss = (torch.ones_like(weight) @ weight).sum()
        scaler.scale(loss).backward()  # float16 ends just below 2**16
        scaler.step(optimizer)
        scaler.update()
        seen.append((weight.item(), scaler.get_scale()))
    assert seen == [(1.0, 2.0**15), (0.75, 2.0**15)]


def test_float32_as_the_target_casts_up(device):
    gate = torch.nn.Linear(4, 2, device=device, dtype=torch.bfloat16)
    with torch.autocast(device, torch.float32):
        assert gate(torch.ones(3, 4, device=device, dtype=torch.bfloat16)).dtype is torch.float32


def test_a_weight_is_cast_once_and_the_cast_dies_with_the_region(device):
    weight, batch = torch.ones(64, 64, device=device, requires_grad=True), torch.ones(0, 64, device=device)
    before = torch.hpu.memory_allocated()
    with torch.autocast(device):
        outputs = [F.linear(batch.requires_grad_(), weight) for _ in range(10)]
        assert torch.hpu.memory_allocated() - before == 2 * weight.numel()
        del outputs
        assert torch.hpu.memory_allocated() - before == 2 * weight.numel()
    assert torch.hpu.memory_allocated() == before


def test_the_weight_cache_follows_cpus():
    def answers(device):
        target = types.SimpleNamespace(device=device, module=None, stall=None)
        return {question: outcomes.attempt(call) for question, call in probes.weight_cache(target)}

    expected = answers("cpu")
    assert {"True", "False"} <= set(expected.values())
    assert answers("hpu") == expected


@pytest.mark.parametrize("reentrant", [False, True])
def test_cached_casts_give_cpus_gradients_under_checkpointing(device, reentrant):
    def gradient(device):
        weight = torch.full((2, 2), 0.5, device=device, requires_grad=True)
        state = torch.ones(1, 2, device=device, requires_grad=True)
        with torch.autocast(device, torch.bfloat16):
            for _ in range(3):
                state = checkpoint(lambda x: x @ weight, state, use_reentrant=reentrant)
        state.sum().backward()
        return weight.grad.tolist()

    assert gradient(device) == gradient("cpu")


def test_a_function_transform_runs_under_autocast(device):
    ones = torch.ones(2, 2, device=device)
    with torch.autocast(device):
        assert torch.func.grad(lambda weight: (ones @ weight).sum())(ones).tolist() == [[2, 2], [2, 2]]


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_traces_under_autocast(device):
    layer, batch = torch.nn.Linear(2, 2, device=device), torch.ones(1, 2, device=device)
    with torch.autocast(device):
        assert torch.equal(torch.jit.trace(layer, batch)(batch), layer(batch))
