"""torch's compilers and profiler, with the device installed."""

import pytest
import torch
from torch import nn

import fakeaccel

pytestmark = pytest.mark.filterwarnings("ignore")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)

    def forward(self, x):
        hidden = self.norm(self.linear(x)).transpose(0, 1) * 2 + torch.ones(4, device=x.device)
        hidden = hidden.transpose(0, 1).view(-1, 1, 3, 4).to(torch.float64)
        return nn.functional.scaled_dot_product_attention(hidden, hidden, hidden) + torch.tensor(1.0)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_compiled_step_matches_cpu(backend):
    torch.compiler.reset()
    model, batch = Block(), torch.randn(2, 3, 4)
    expected = model(batch)
    (gradient,) = torch.autograd.grad(expected.square().sum(), model.linear.weight)
    result = torch.compile(model.to("hpu:1"), backend=backend, fullgraph=True)(batch.to("hpu:1"))
    result.square().sum().backward()
    torch.testing.assert_close((result.cpu(), model.linear.weight.grad.cpu()), (expected, gradient))


def test_compiled_code_may_break_draw_autocast_and_use_streams(device):
    @torch.compile
    def step(x, side):
        x = nn.functional.dropout(x, 0.5)
        if x.sum() > 0:
            with torch.autocast(device, torch.bfloat16):
                x = x[None] @ x[:, None]
        side.wait_stream(torch.accelerator.current_stream())
        with torch.hpu.stream(side):
            x = x + 1
        torch.hpu.current_stream().wait_stream(side)
        return x + torch.zeros(1, device="hpu", dtype=x.dtype)

    torch.compiler.reset()
    ones = torch.ones(16, device=device)
    torch.manual_seed(0)
    result = step(ones, torch.Stream())
    torch.manual_seed(0)
    assert result.dtype is torch.bfloat16
    assert result.item() == nn.functional.dropout(ones, 0.5).square().sum().item() + 1


def test_a_graph_without_tensors_is_not_given_to_inductor(device, monkeypatch):
    @torch.compile(dynamic=True)
    def following(x, layer):
        layer += 1
        torch._dynamo.graph_break()
        return x * layer

    monkeypatch.setattr("torch._inductor.compile_fx.fx_codegen_and_compile", None)
    assert following(torch.ones(1, device=device), 2).item() == 3


def test_the_default_backend_keeps_work_on_its_streams(device):
    side = torch.hpu.Stream()

    @torch.compile(fullgraph=True)
    def step(x):
        main, event = torch.hpu.current_stream(), torch.hpu.Event()
        event.record()
        event.wait(side)
        with torch.hpu.stream(side):
            doubled = x * 2
        main.wait_stream(side)
        return doubled + 1

    ones = torch.ones(2, device=device)
    with fakeaccel.trace() as record:
        assert step(ones).tolist() == [3, 3]
    streams = {event.name: event.stream for event in record.events if event.kind == "kernel"}
    assert streams["mul"] != streams["add"]
    torch.hpu.synchronize()
    with torch.hpu.Stream():
        assert step(ones).tolist() == [3, 3]


def test_an_event_made_in_compiled_code_orders_streams(device):
    side = torch.hpu.Stream()

    @torch.compile
    def start(x):
        event = torch.hpu.Event()
        event.record()
        event.wait(side)
        with torch.hpu.stream(side):
            return x * 2

    doubled = start(torch.ones(2, device=device))
    side.synchronize()
    assert doubled.tolist() == [2, 2]


def test_export(device):
    model, batch = Block(), torch.randn(2, 3, 4)
    expected = model(batch)
    program = torch.export.export(model.to(device), (batch.to(device),))
    for each in (program, program.run_decompositions()):
        torch.testing.assert_close(each.module()(batch.to(device)).cpu(), expected)


def scripted_ones(x: torch.Tensor):
    return torch.ones(2, device=x.device).to(torch.int64) + torch.tensor([1, 2]).to(x.device)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript compiler")
def test_script_still_knows_the_factories(device):
    assert torch.jit.script(scripted_ones)(torch.ones(1, device=device)).tolist() == [2, 3]


def test_fx_still_knows_the_factories(device):
    traced = torch.fx.symbolic_trace(lambda x: torch.zeros_like(x))
    assert [node.target for node in traced.graph.nodes][1] is torch.zeros_like
    assert traced(torch.ones(1, device=device)).tolist() == [0]


@pytest.mark.parametrize("options", [{}, {"activities": [torch.profiler.ProfilerActivity.CPU]}])
def test_the_profiler_counts_each_op_once(device, options):
    x = torch.ones(2, 2, device=device)
    with torch.profiler.profile(record_shapes=True, profile_memory=True, **options) as profile:
        ((x @ x) + 1).relu()
    counts = {event.key: event.count for event in profile.key_averages()}
    assert {key: count for key, count in counts.items() if key.startswith("aten::")} == {
        f"aten::{name}": 1 for name in ("matmul", "mm", "add", "relu")
    }


def test_dispatch_modes_see_only_the_programs_ops(device):
    from torch.utils.flop_counter import FlopCounterMode

    x = torch.ones(2, 2, device=device)
    with FlopCounterMode(display=False) as counter:
        x @ x
    assert counter.get_total_flops() == 16
