"""Autocast's target dtypes, and its cache of cast weights."""

from __future__ import annotations

import itertools

import torch

from tests.hardware.probes import Questions, snippets
from tests.hardware.targets import Target


def targets(target: Target) -> Questions:
    set_up = """
def result(target, given, function):
    x = torch.ones(4, 4, device=device, dtype=getattr(torch, given))
    with torch.autocast(device, target and getattr(torch, target)):
        return function(x, x).dtype

def softmax(x, _): return x.softmax(0)
def mixed(x, y): return torch.addcmul(x, y.float(), y)
"""
    cases = itertools.product(
        (None, "bfloat16", "float32", "float64"),
        ("float16", "bfloat16", "float32", "float64"),
        ("F.linear", "torch.atan2", "softmax", "mixed"),
    )
    lines = [f"result({wanted!r}, {given!r}, {function})" for wanted, given, function in cases]
    yield from snippets.ask(target, set_up, lines, snippets.value)


def weight_cache(target: Target) -> Questions:
    set_up = """
from contextlib import nullcontext
weight, x = torch.ones(2, 2, device=device, requires_grad=True), torch.ones(2, 2, device=device)

def region(dtype=torch.bfloat16, **options):
    return torch.autocast(device, dtype, **options)

def sees_update(weight, outer=region, first=nullcontext, second=nullcontext, use=F.linear):
    with outer():
        with first():
            before = use(x, weight)
        weight.detach().add_(1)
        with second():
            return not torch.equal(use(x, weight).float(), before.float())

def after(first, second=nullcontext):
    with region():
        with first():
            F.linear(x, weight)
        with second():
            output = F.linear(x, weight)
    return output.dtype, output.requires_grad
"""
    lines = """
        sees_update(weight)
        sees_update(weight.detach())
        sees_update(weight * 1)
        sees_update(weight.detach()[:].requires_grad_())
        sees_update(weight.detach().half().requires_grad_())
        sees_update(weight, lambda: region(cache_enabled=False))
        sees_update(weight, nullcontext, region, region)
        sees_update(weight, region, region, region)
        sees_update(weight, second=lambda: region(cache_enabled=False))
        sees_update(weight, first=torch.no_grad, second=torch.no_grad)
        sees_update(weight, first=torch.no_grad)
        sees_update(weight, second=torch.no_grad)
        sees_update(weight, first=torch.inference_mode, second=torch.inference_mode)
        sees_update(weight, second=lambda: nullcontext(torch.clear_autocast_cache()))
        sees_update(weight, lambda: torch.autocast("cpu"), region, region)
        sees_update(weight, use=torch.pow, first=lambda: nullcontext(x.add_(1)))
        after(torch.no_grad)
        after(torch.inference_mode)
        after(nullcontext, lambda: region(torch.float16))
    """
    yield from snippets.ask(target, set_up, lines, snippets.value)


def casts_held_for_a_hundred_steps(target: Target) -> int:
    layer = torch.nn.Linear(512, 512, bias=False, device=target.device)
    state = torch.ones(1, 512, device=target.device)
    with torch.autocast(target.device, torch.bfloat16):
        state = layer(state)
        before = target.module.memory_allocated()
        for _ in range(100):
            state = layer(state)
        return int(target.module.memory_allocated() - before) // (2 * layer.weight.numel())
