"""Which forms of indexing, copying and training make the host wait."""

from __future__ import annotations

import itertools

from tests.hardware.probes import Questions, snippets
from tests.hardware.targets import Target

_SET_UP = """
host, host_scalar, host_pair = torch.ones(4), torch.tensor(2.0), torch.ones(2)
host_indices, host_index, host_mask = torch.tensor([0, 2]), torch.tensor(1), torch.tensor([1, 0, 1, 0]).bool()
host_flag, host_grid, host_single = torch.tensor(True), torch.ones(4, 4), torch.ones(1)
for name in [name for name in globals() if name.startswith("host_")]:
    globals()[name.removeprefix("host_")] = globals()[name].to(device)
x, pinned, pinned_grid = host.to(device), host.pin_memory(), host_grid.pin_memory()
pinned_indices, leaf = host_indices.pin_memory(), x.clone().requires_grad_()
"""


def indexing(target: Target) -> Questions:
    homes = ("", "host_")
    keys = [home + name for name in ("indices", "index", "mask", "flag") for home in homes]
    keys += ["pinned_indices", "[0, 2]", "1", ":2", "True"]
    values = ["1", "scalar", "host_scalar", "single", "pair"]
    lines = [f"x[{key}]" for key in keys] + [f"leaf[{key}].sum().backward()" for key in keys]
    for key, value in itertools.product(keys, values):
        if value != "pair" or key.endswith(("indices", "mask")):
            lines.append(f"x[{key}] = {value}")
            if value != "1" and key.endswith(("indices", "mask")):
                lines.append(f"x.index_put_(({key},), {value}, accumulate=True)")
    for key in ("mask, indices", "mask, mask", ":, mask", "host_mask, indices", "indices, host_indices"):
        lines += [f"grid[{key}]", f"grid[{key}] = 1", f"grid[{key}] = scalar"]
    lines += ["host[indices] = 1", "host[mask] = 1", "host[host_indices] = scalar", "x[mask] += 1"]
    lines += ["x[host_mask] = host_single", "x[mask] = host_single", "x[host_indices[:0]]", "x[:0][mask[:0]]"]
    yield from snippets.ask(target, _SET_UP, lines, target.host_wait)


def copies(target: Target) -> Questions:
    forms = [
        *(f"{source}.to(device{{}})" for source in ("host", "pinned", "host_scalar", "pinned_grid[:, :2]")),
        *("pinned.to(device, torch.float16{})", "pinned_grid.t().to(device{})", "host[:0].to(device{})"),
        *(f"{source}.to('cpu'{{}})" for source in ("x", "grid[:, :2]", "x[:0]")),
        "x.to('cpu', torch.float16{})",
        *(f"{to}.copy_({of}{{}})" for to, of in itertools.permutations(("x", "host", "pinned"), 2)),
        *(
            "x.copy_(host_scalar{})",
            "grid.copy_(pinned{})",
            "grid[:, 0].copy_(pinned{})",
            "x.copy_(grid[0]{})",
        ),
        *("pinned_grid[:, 0].copy_(x{})", "pinned.copy_(grid[:, 0]{})", "pinned.copy_(x.half(){})"),
        *("pinned_grid.copy_(grid.t(){})", "pinned_grid.copy_(x{})"),
    ]
    lines = [form.format(option) for form in forms for option in ("", ", non_blocking=True")]
    yield from snippets.ask(target, _SET_UP, lines, target.host_wait)


def calls(target: Target) -> Questions:
    lines = """
        scalar.item()
        x.tolist()
        repr(x)
        torch.tensor([1.0], device=device)
        torch.tensor(1.0, device=device)
        torch.full((), 1.0, device=device)
        x.new_tensor([1.0])
        x + host_scalar
        x.fill_(scalar)
        x.fill_(host_scalar)
        host.fill_(scalar)
        x.masked_fill(mask, scalar)
        x.masked_fill(mask, host_scalar)
        x.masked_fill(mask, 1)
        x.index_fill(0, indices, scalar)
        x.index_fill(0, indices, host_scalar)
        x.masked_scatter(mask, x)
        torch.where(mask, x, 0)
        torch.where(mask, x, host_scalar)
        torch.where(host_flag, x, x)
        torch.where(mask)
        torch.nonzero_static(mask, size=2)
        x.repeat_interleave(2)
        x.repeat_interleave(mask.long())
        x.repeat_interleave(mask.long(), output_size=2)
        F.one_hot(indices)
        F.one_hot(indices, 4)
        torch.histc(x, 4)
        torch.histc(x, 4, 0, 2)
        torch.bincount(indices, minlength=4)
        torch.multinomial(x, 1)
        torch.multinomial(x, 2)
        torch.multinomial(x, 2, replacement=True)
        torch.randperm(8, device=device)
        torch.normal(x, x)
        torch.normal(x, 1.0)
        x.bernoulli_(host / 2)
        torch.bernoulli(x / 2)
        torch.poisson(x)
        torch.distributions.Categorical(x).sample()
        torch.distributions.Categorical(x, validate_args=False).sample()
        torch.isin(indices, indices)
        torch.isin(indices, torch.arange(100, device=device))
        torch.linspace(scalar, scalar, 3, device=device)
        torch.arange(scalar, device=device)
        torch._assert_async(flag)
        F.cross_entropy(grid, mask.long())
        F.cross_entropy(grid, mask.long(), label_smoothing=0.1)
        F.cross_entropy(grid, mask.long(), weight=x, label_smoothing=0.1)
        F.embedding(indices, grid, max_norm=1.0)
        F.embedding(indices, grid.requires_grad_()).sum().backward()
        F.embedding(indices.repeat(4000), grid.requires_grad_()).sum().backward()
        F.embedding(indices, grid.requires_grad_(), sparse=True).sum().backward()
        leaf.max().backward()
        leaf.prod().backward()
        leaf.cumprod(0).sum().backward()
        leaf.norm().backward()
        module.synchronize()
        module.current_stream().synchronize()
        module.current_stream().record_event().synchronize()
        module.current_stream().query()
        module.Stream().wait_stream(module.current_stream())
        module.memory_allocated()
        module.get_rng_state()
        torch.manual_seed(0)
    """
    yield from snippets.ask(target, _SET_UP, lines, target.host_wait)


def training(target: Target) -> Questions:
    set_up = """
from functools import cache
leaf = torch.ones(4, device=device, requires_grad=True)
leaf.grad, scaler = torch.ones_like(leaf), torch.amp.GradScaler(device)
scaler.scale(leaf.sum())
optimizer = cache(lambda name, **options: getattr(torch.optim, name)([leaf], **options))
layer = cache(lambda name, *sizes: getattr(nn, name)(*sizes, device=device))
steps = torch.ones(4, 8, 8, device=device)
"""
    ways = ("foreach=False", "foreach=True", "fused=True")
    lines = [f"optimizer({name!r}, {way}).step()" for name in ("SGD", "AdamW") for way in ways]
    lines += [f"scaler.step(optimizer('AdamW', {way})); scaler.update()" for way in ways[1:]]
    lines += [
        "nn.utils.clip_grad_norm_(leaf, 1)",
        "nn.utils.clip_grad_norm_(leaf, 1, error_if_nonfinite=True)",
    ]
    layers = ("'BatchNorm1d', 8", "'LSTM', 8, 8", "'Conv1d', 8, 8, 3", "'TransformerEncoderLayer', 8, 2")
    lines += [f"layer({each})(steps)[0].sum().backward()" for each in layers]
    yield from snippets.ask(target, set_up, lines, target.host_wait)
